"""examples/onnxruntime-training on real ONNX Runtime, and the ways in which its original missed a failure."""

import pytest

from tests.support.examples import assert_all_passed, checks_of, copy_example, edit, onnxruntime_packages, use_python


@pytest.fixture
def example(project, frameworks_python):
    copy_example("onnxruntime-training", project.root)
    use_python(project, frameworks_python)
    project.env["PYTHONPATH"] = str(onnxruntime_packages())
    return project


def test_the_nightly_run_needs_no_label_and_onnx_runtimes_loss_is_pytorchs(example):
    ran = example.run("--event-name", "schedule", "--event-cron", "0 7 * * *")
    assert_all_passed(ran, ["trainer", "examples", "parity/runtime=pytorch", "parity/runtime=onnxruntime"])
    assert "same_loss_as" in checks_of(ran.tests["parity/runtime=onnxruntime"], "passed")
    assert "slowest durations" in ran.log("trainer")


def test_a_failed_suite_skips_nothing_and_nan_fails_cases_that_passed(example):
    edit(example.root / "trainers.py", "self.module.lazy_reset_grad()", "pass")
    edit(example.root / "tasks.py", "+ bright[:, None, :, None]", "/ bright[:, None, :, None]")

    ran = example.run()
    trainer, examples, pytorch, onnxruntime = ran.tests.values()
    assert ran.code == 1
    assert (trainer["status"], trainer["exit_code"]) == ("failed", 1)
    assert (examples["cases"]["passed"], examples["cases"]["failed"]) == (2, 0)
    assert (examples["status"], examples["diagnosis"]["cause"]) == ("failed", "nan_loss")
    assert "[image]" in examples["reason"]
    assert pytorch["status"] == "passed", pytorch["reason"]
    assert (onnxruntime["status"], onnxruntime["exit_code"]) == ("failed", 0)
    assert "same_loss_as" in checks_of(onnxruntime, "failed")
