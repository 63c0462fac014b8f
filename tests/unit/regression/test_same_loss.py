import pytest

from tests.support.noise import healthy, run_of
from traingate.judge.regression import regression_checks
from traingate.judge.regression.recording import baseline_of
from traingate.model.baseline import References
from traingate.model.checks import Checks, SameLossCheck
from traingate.model.curves import Curves
from traingate.model.evidence import Evidence, Series
from traingate.model.job import Job

LOSS = healthy(9)["loss"]
SEEDS = baseline_of([run_of(loss=healthy(seed)["loss"]) for seed in range(5)])


def compared(run, twin=None, within=None, twin_baseline=None):
    job = Job(name="ddp", checks=Checks(same_loss_as=SameLossCheck(test="single", within=within)))
    references = References(twin=Curves((twin or run_of(loss=LOSS)).series), twin_baseline=twin_baseline)
    (finding,), _ = regression_checks(job, Evidence(series=run.series), references, 0)
    return finding


@pytest.mark.parametrize(
    ("factor", "within", "status"), [(1.0009, None, "passed"), (0.998, None, "failed"), (1.02, 0.03, "passed")]
)
def test_the_tolerance_is_a_thousandth_unless_it_is_given(factor, within, status):
    assert compared(run_of(loss=LOSS * factor), within=within).status == status


def test_a_resumed_run_is_compared_on_the_steps_that_it_shares():
    assert "on 60 shared steps (61 to 120)" in compared(run_of(61, loss=LOSS[60:])).message
    assert compared(run_of(61, loss=LOSS[:60])).step == 61


def test_steps_that_are_trained_again_after_a_restart_are_compared_too():
    steps = [*range(1, 51), *range(41, 121)]
    run = run_of()
    run.series["loss"] = Series.of("loss", [LOSS[step - 1] for step in steps], steps)
    assert compared(run).status == "passed"
    run.series["loss"].values[52] *= 1.01
    assert compared(run).step == 43


@pytest.mark.parametrize(
    ("run", "twin"),
    [
        (run_of(121, loss=LOSS), None),
        (run_of(None, loss=LOSS[:60]), None),
        (run_of(), None),
        (run_of(loss=LOSS), run_of(step_time=LOSS)),
    ],
)
def test_no_shared_steps_is_missing(run, twin):
    assert compared(run, twin).status == "missing"


def test_the_other_tests_recorded_band_is_laid_around_its_curve_of_today():
    today, another = run_of(loss=LOSS * 2), healthy(10)["loss"]
    assert "within the recorded band" in compared(run_of(loss=another * 2), today, twin_baseline=SEEDS).message
    assert compared(run_of(loss=another), today, twin_baseline=SEEDS).status == "failed"
    assert compared(run_of(loss=another * 2), today, within=0.01, twin_baseline=SEEDS).status == "failed"


def test_a_band_that_covers_only_some_of_the_steps_is_not_used():
    short = baseline_of([run_of(loss=healthy(seed)["loss"][:50]) for seed in range(5)])
    assert compared(run_of(loss=[*LOSS[:100], *LOSS[100:] * 2]), twin_baseline=short).step == 101
