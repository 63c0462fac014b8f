import pytest

from traingate.model.errors import InfrastructureError, UsageError
from traingate.store.artifacts import check_destination, keep_copy


@pytest.fixture
def run(tmp_path):
    (folder := tmp_path / "out" / "jobs").mkdir(parents=True)
    (folder / "log.txt").write_text("step 1\n")
    (tmp_path / "out" / "result.json").write_text('{"version": 1, "id": "run-7", "status": "passed"}')
    return folder.parent


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_a_copy_is_named_for_the_run_and_a_relative_place_starts_at_the_suite(run, tmp_path):
    assert keep_copy(run, "kept/runs", tmp_path) == str(tmp_path / "kept/runs/run-7")
    assert files(tmp_path / "kept/runs") == ["run-7/jobs/log.txt", "run-7/result.json"]


def test_no_other_file_of_this_machine_is_carried_away(run, tmp_path):
    (run / ".env").write_text("beside the run, in a folder that --out named")
    (tmp_path / "private").write_text("key")
    (run / "jobs" / "link").symlink_to(tmp_path / "private")
    keep_copy(run, "kept", tmp_path)
    assert files(tmp_path / "kept/run-7") == ["jobs/log.txt", "result.json"]


def test_a_copy_that_broke_off_has_no_result(run, tmp_path):
    (tmp_path / "kept/run-7").mkdir(parents=True)
    (tmp_path / "kept/run-7/jobs").write_text("in the way")
    with pytest.raises(InfrastructureError, match="could not copy the run"):
        keep_copy(run, "kept", tmp_path)
    assert files(tmp_path / "kept/run-7") == ["jobs"]


@pytest.mark.parametrize("place", ["ftp://host/runs", "s3://", "s3:///runs"])
def test_a_place_that_is_no_folder_or_bucket_is_refused(place):
    with pytest.raises(UsageError, match="s3://BUCKET/PATH"):
        check_destination(place)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(UsageError, match="pip install gcsfs"):
        check_destination("gs://bucket/runs")
