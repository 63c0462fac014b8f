import itertools
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.project import REPO
from tests.support.results import judged, result_of
from traingate.analysis.compare import compare
from traingate.analysis.history import histories
from traingate.cli.main import traingate
from traingate.judge.regression.shifts import FALSE_SHIFTS, shifts
from traingate.model.errors import UsageError
from traingate.model.hardware import Device, Provenance
from traingate.model.job import Job
from traingate.store import runs
from traingate.store.history import trends
from traingate.store.journal import Journal, JournalEntry
from traingate.store.runs import RunFolder, runs_of


@pytest.fixture
def root(tmp_path, monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(runs, "new_run_id", lambda: f"run-{next(numbers):03}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def add_run(
    root, commit="a", status="passed", loss=2.0, seconds=0.1, name="train", out=None, when="2020-01-01", **fields
):
    folder = RunFolder.create(root, out)
    test = judged(name, status, series={"loss": [4, 3, loss], "step_time": [seconds] * 3}, **fields)
    test = test.having(curves=folder.save_curves(folder.path, test.curves))
    folder.write_result(
        result_of(test, id=folder.id, commit=commit * 40 or None, started_at=f"{when}T00:00:00+00:00"), {}
    )
    return folder


def said(*arguments):
    return CliRunner().invoke(traingate, arguments, catch_exceptions=False).output


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("rubbish" * 999)])
def test_the_index_is_rebuilt_from_the_results(root, damage):
    for loss in (1, 2, 3):
        add_run(root, loss=loss)
    before = trends(root)["train"]
    (index,) = root.glob(".traingate/*.sqlite")
    damage(index)
    assert trends(root)["train"] == before
    assert [point.final_loss for point in before] == [1, 2, 3]
    assert index.read_bytes().startswith(b"SQLite")


def test_an_index_of_the_first_version_is_read_and_added_to(root):
    add_run(root)
    trends(root)
    with closing(sqlite3.connect(root / ".traingate/history-1.sqlite")) as index:
        stamp = index.execute("SELECT * FROM runs").fetchone()
        index.executescript("DROP TABLE runs; DROP TABLE results;" + (REPO / "tests/frozen/history-1.sql").read_text())
        index.execute("INSERT INTO runs VALUES (?, ?)", stamp)
        index.commit()
    add_run(root)
    old, new = trends(root)["train"]
    assert (old.commit, old.final_loss, old.step_time, old.attempts, new.final_loss) == ("c0ffee", 7.5, 0.25, 2, 2.0)


def test_the_index_follows_results_that_come_change_and_go(root):
    gone, damaged, detached = add_run(root), add_run(root), add_run(root, status="running")
    assert len(trends(root)["train"]) == 2
    shutil.rmtree(gone.path)
    (damaged.path / "result.json").write_text("{")
    detached.write_result(result_of(judged("train", "failed"), id=detached.id), {})
    assert [(point.run_id, point.status) for point in trends(root)["train"]] == [(detached.id, "failed")]


def test_flaky_means_another_verdict_on_the_same_code_or_a_pass_after_a_retry(root):
    for commit, status in [("a", "passed"), ("a", "failed"), ("b", "failed"), ("b", "failed")]:
        add_run(root, commit, status)
    add_run(root, "c", attempts=2)
    (history,) = histories(root)
    assert (history.flaky, history.flaky_rate, history.flips) == (2, 0.4, 2)


def test_a_failure_in_an_edited_tree_or_with_other_settings_is_not_flaky(root):
    add_run(root, environment=Provenance(), rerun="traingate run train")
    add_run(root, status="failed", environment=Provenance(dirty=True))
    add_run(root, status="failed", environment=Provenance(), rerun="traingate run train --set 'env.BUG=a b'")
    (history,) = histories(root)
    assert (history.flaky, history.runs[-1].flags) == (0, "--set 'env.BUG=a b'")


def test_without_git_a_lone_failure_is_flaky_and_a_lasting_one_is_not(root):
    for status in ("passed", "failed", "passed", "failed", "failed"):
        add_run(root, "", status)
    assert histories(root)[0].flaky == 1


def test_the_commits_at_which_step_time_and_loss_shifted_are_named(root):
    noise = np.random.default_rng(0).normal(1, 0.02, 12)
    for number, commit in enumerate("0123456789ab"):
        add_run(root, commit, loss=2.0 if number < 9 else 2.1, seconds=noise[number] * (0.1 if number < 5 else 0.13))
    output = said("history", "train")
    assert [(shift.metric, shift.commit[0]) for shift in histories(root)[0].shifts] == [
        ("step_time", "5"),
        ("final_loss", "9"),
    ]
    assert "final loss shifted from 2 to 2.1 (+5.0%) at commit 9999999999" in output


def test_other_hardware_is_no_shift(root):
    for seconds, model in [(0.1, "H100")] * 4 + [(0.9, "T4")] * 4:
        add_run(root, seconds=seconds, environment=Provenance(devices=(Device(model),)))
    assert histories(root)[0].shifts == []


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([0] * 20 + [1] * 10 + [0] * 20, [20, 30]),
        ([0] * 9 + [1] + [0] * 9, []),
        ([0] * 9 + [1], []),
        ([0] * 3 + [1] * 3, [3]),
    ],
)
def test_a_shift_is_found_when_it_lasts_even_if_it_is_undone_later(levels, expected):
    assert shifts(np.random.default_rng(0).normal(levels, 0.03), 0.05) == expected


def test_one_run_shows_a_shift_in_a_figure_that_never_varied():
    assert shifts(np.array([2.0] * 5 + [2.1]), 0.002) == [5]


def test_steady_figures_seldom_show_a_shift():
    series = np.random.default_rng(0).normal(size=(300, 30))
    assert np.mean([bool(shifts(values, 0.05)) for values in series]) <= FALSE_SHIFTS


def test_a_name_selects_its_legs_and_a_typo_gets_the_nearest(root):
    for name in ("llama/fsdp=1", "llama/fsdp=4", "mixtral"):
        add_run(root, name=name)
    assert len(histories(root, "llama")) == 2
    with pytest.raises(UsageError, match="Did you mean 'mixtral'"):
        histories(root, "mixtrel")


def test_two_runs_are_shown_side_by_side(root):
    first = add_run(root, environment=Provenance(packages={"torch": "1"}))
    second = add_run(root, "b", "failed", loss=2.5, seconds=0.2, environment=Provenance(packages={"torch": "2"}))
    (test,) = compare(first, second).tests
    assert {figure.name: figure.change for figure in test.figures}["final_loss"] == 0.25
    output = said("compare", first.id, str(second.path))
    for expected in ("train: passed -> failed", "+100.0%", "at step 3", "torch 1 -> 2"):
        assert expected in output


def test_pruning_names_what_it_deletes_and_spares_what_is_in_use_or_the_users(root):
    old, linked, detached = add_run(root), add_run(root, out=root / "mine"), add_run(root, status="running")
    watched, newest = add_run(root), add_run(root)
    assert f"would delete {old.id}" in said("prune", "--keep", "1", "--dry-run")
    assert len(runs_of(root)) == 5
    with watched.watched():
        assert f"deleted {old.id}" in said("prune", "--keep", "1")
    assert [run.id for run in runs_of(root)] == [detached.id, watched.id, newest.id]
    assert linked.read_result().id == linked.id
    assert len(trends(root)["train"]) == 2


def test_pruning_spares_a_run_whose_job_could_not_be_stopped(root):
    run = add_run(root, status="error")
    Journal(run).save_entry(JournalEntry(label="train", job=Job(name="train"), submitted=True))
    assert f"kept {run.id}" in said("prune", "--keep", "0")
    Journal(run).save_result("train", run.read_result().tests[0])
    assert f"deleted {run.id}" in said("prune", "--keep", "0")


def test_pruning_by_age_keeps_the_young_and_needs_to_be_told_what_to_keep(root):
    add_run(root)
    young = add_run(root, when="2999-01-01")
    assert "--keep N" in said("prune")
    said("prune", "--older-than", "30")
    assert [run.id for run in runs_of(root)] == [young.id]
