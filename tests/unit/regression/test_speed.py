import re

import numpy as np
import pytest

from tests.support.noise import STEPS, healthy, judged_against, run_of
from traingate.model.hardware import Device, Provenance

RECORDED = [{"step_time": healthy(seed)["step_time"]} for seed in range(5)]
TIMES = healthy(9)["step_time"]


def detectable(finding):
    return (
        float(re.search(r"the smallest slowdown that this baseline can detect is ([\d.]+)%", finding.message)[1]) / 100
    )


def test_the_stated_smallest_slowdown_is_where_the_verdict_turns():
    usual = np.exp(np.mean([np.log(np.median(run["step_time"])) for run in RECORDED]))
    limit = detectable(judged_against(RECORDED, {"step_time": TIMES}))
    assert 0.05 <= limit < 0.25
    for slower, status in ((0.9 * limit, "passed"), (1.1 * limit, "failed")):
        assert judged_against(RECORDED, {"step_time": np.full(STEPS, usual * (1 + slower))}).status == status


def test_an_improvement_passes_and_suggests_recording_again():
    finding = judged_against(RECORDED, {"step_time": TIMES / 2})
    assert finding.status == "passed"
    assert "record the baseline again" in finding.message


def test_lower_throughput_fails_and_higher_passes():
    recorded = [{"throughput": 1 / run["step_time"]} for run in RECORDED]
    assert judged_against(recorded, {"throughput": 0.7 / TIMES}).metric == "throughput"
    assert judged_against(recorded, {"throughput": 2 / TIMES}).status == "passed"


def test_a_slowdown_in_the_last_part_fails():
    finding = judged_against(RECORDED, {"step_time": np.append(TIMES[:100], TIMES[100:] * 1.5)})
    assert finding.status == "failed"
    assert "in the last part of the run (from step 97)" in finding.message


def test_warm_up_and_a_few_slow_steps_do_not_count():
    times = TIMES * np.where(np.arange(STEPS) % 10 == 9, 8, 1) * np.where(np.arange(STEPS) < 58, 30, 1)
    assert judged_against(RECORDED, run_of(warmup=58, step_time=times)).status == "passed"


def test_speed_is_not_judged_from_two_runs_and_the_result_says_so():
    one = healthy()
    finding = judged_against([one, one], one | {"step_time": TIMES * 10})
    assert finding.status == "passed"
    assert "only from 3 recorded runs up" in finding.message


def test_runs_that_agree_exactly_still_allow_for_another_day():
    assert detectable(judged_against([{"step_time": np.full(20, 0.1)}] * 3, {"step_time": np.full(20, 0.103)})) == 0.05


def test_a_machine_that_changed_pace_within_the_recorded_runs_widens_the_bound():
    wandering = [{"step_time": np.roll(np.repeat([0.2, 0.2, 0.2, 0.3, 0.2], 24), 24 * (run % 2))} for run in range(5)]
    assert judged_against(wandering, {"step_time": np.full(STEPS, 0.3)}).status == "passed"


def test_uneven_steps_excuse_a_busy_machine_but_not_any_slowdown():
    uneven = TIMES * np.exp(np.random.default_rng(0).normal(0, 0.3, STEPS))
    assert judged_against(RECORDED, {"step_time": uneven * 1.4}).status == "passed"
    assert judged_against(RECORDED, {"step_time": uneven * 2}).status == "failed"


@pytest.mark.parametrize(("peak", "status"), [(1020, "passed"), (500, "passed"), (1300, "failed")])
def test_only_a_higher_peak_of_memory_fails(peak, status):
    recorded = [run | {"device_memory": [10, 1000 + number, 900]} for number, run in enumerate(RECORDED)]
    assert judged_against(recorded, {"step_time": TIMES, "device_memory": [10, peak, 400]}).status == status


def test_unmeasured_memory_is_missing_on_a_device_but_not_in_a_log():
    recorded = [run | {"device_memory": [1000]} for run in RECORDED]
    assert judged_against(recorded, {"step_time": TIMES}).status == "passed"
    assert (
        judged_against(recorded, {"step_time": TIMES}, provenance=Provenance(devices=(Device("T4"),))).status
        == "missing"
    )
