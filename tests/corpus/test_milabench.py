"""`summary` and `check` on milabench's own runs."""

import shutil

import pytest

from tests.support.project import REPO
from tests.support.tools import unavailable

CORPUS = REPO.parent / "shared" / "corpus"
RUNS = CORPUS / "milabench"


@pytest.fixture(autouse=True)
def corpus():
    if not RUNS.is_dir():
        unavailable(f"{RUNS} is not there")


def test_the_score_is_the_one_that_milabench_gives(project):
    summary = project.cli("summary", RUNS / "first", "--json").json
    (test,) = summary["tests"]
    assert (test["name"], test["processes"], test["failures"]) == ("benchio", 4, 0)
    assert {round(figure, 2) for figure in (summary["score"], test["score"], test["throughput"]["mean"])} == {7979.82}


def test_a_run_with_device_samples_passes_and_one_without_has_no_verdict(project):
    assert project.cli("check", RUNS / "second").code == 0
    unsampled = project.cli("check", RUNS / "first", "--json")
    assert unsampled.code == 3
    assert [check["name"] for check in unsampled.test["checks"] if check["status"] != "passed"] == ["device_load"]


def test_a_real_run_that_is_cut_off_is_counted_and_not_dropped(project):
    copy = shutil.copytree(RUNS / "first", project.root / "run", copy_function=shutil.copyfile)
    file = copy / "benchio.0.R1.data"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    (test,) = project.cli("summary", copy, "--json").json["tests"]
    assert (test["processes"], test["failures"], test["score"]) == (4, 1, pytest.approx(7979.82 * 0.75, abs=0.01))
