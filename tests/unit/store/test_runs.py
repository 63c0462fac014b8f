import numpy as np
import pytest

from traingate.model.curves import Band, Curves
from traingate.model.errors import InfrastructureError, UsageError
from traingate.model.evidence import Series
from traingate.model.result import Result, TestResult
from traingate.model.verdict import Status
from traingate.store.runs import RunFolder, runs_of, write_atomically


def finished(root, out=None):
    folder = RunFolder.create(root, out)
    folder.write_result(Result(id=folder.id, status=Status.PASSED), {"junit.xml": b"<x/>"})
    (folder.attempt_dir("t", 1) / "model.pt").write_text("weights")
    return folder


def test_a_reused_out_folder_starts_empty_and_the_earlier_run_is_kept(tmp_path):
    out = tmp_path / "out"
    first = finished(tmp_path, out)
    (out / "notes.txt").write_text("mine")
    second = RunFolder.create(tmp_path, out)
    assert sorted(path.name for path in out.iterdir()) == ["notes.txt", "run.json"]
    assert {run.id for run in runs_of(tmp_path)} == {first.id, second.id}
    assert (RunFolder.find(tmp_path, first.id).attempt_dir("t", 1) / "model.pt").read_text() == "weights"


def test_an_out_folder_with_the_users_own_files_of_those_names_is_refused(tmp_path):
    (tmp_path / "summary.md").write_text("mine")
    with pytest.raises(UsageError, match=r"summary\.md exists"):
        RunFolder.create(tmp_path, tmp_path)


def test_an_out_folder_that_a_run_is_writing_to_is_refused(tmp_path):
    with finished(tmp_path, tmp_path / "out").watched(), pytest.raises(UsageError, match="still writing"):
        RunFolder.create(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("content", "says"), [('{"version": 2}', "Upgrade"), ('{"version": 1, "id', "damaged")])
def test_a_newer_or_damaged_result_is_a_clear_error(tmp_path, content, says):
    folder = finished(tmp_path)
    (folder.path / "result.json").write_text(content)
    with pytest.raises(UsageError, match=says):
        folder.read_result()


def test_a_failed_write_leaves_nothing_beside_what_was_there(tmp_path):
    (tmp_path / "result.json" / "inside").mkdir(parents=True)
    with pytest.raises(InfrastructureError, match=r"can't write .*result\.json"):
        write_atomically(tmp_path / "result.json", b"new")
    assert [path.name for path in tmp_path.rglob("*")] == ["result.json", "inside"]


def test_every_name_gets_a_folder_of_its_own_inside_the_run(tmp_path):
    folder = RunFolder.create(tmp_path)
    names = ["a/b", "a-b", "A-b", "..", "../../x", "ü", "ö", "x" * 300, "x" * 301]
    places = [folder.attempt_dir(name, 1).parent.resolve() for name in names]
    assert len({place.name.lower() for place in places}) == len(names)
    assert {place.parent for place in places} == {folder.path.resolve() / "jobs"}


def test_curves_come_back_as_they_were(tmp_path):
    folder = RunFolder.create(tmp_path)
    column = np.array([1.0, 2.0])
    band = Band("b", np.array([3, 4]), column, column - 1, column + 1, means=column * 2)
    curves = Curves({"loss": Series.of("loss", [0.1, np.nan], [3, 4], "a.csv")}, {"loss": band})
    path = folder.save_curves(folder.attempt_dir("t", 1), curves)
    loaded = folder.load_curves(TestResult(name="t", status=Status.PASSED, reason="", curves=path))
    np.testing.assert_equal(vars(loaded.series["loss"]), vars(curves.series["loss"]))
    np.testing.assert_equal(vars(loaded.bands["loss"]), vars(band))
