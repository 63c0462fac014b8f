"""examples/neuron-training on real PyTorch, and the ways in which its original was green without training."""

import pytest

from tests.support.examples import add_broken_twin, assert_all_passed, checks_of, copy_example, use_python
from tests.support.vendor_tools import Tools

EXAMPLE = "neuron-training"
OVERFITS = [f"overfit/model={model}" for model in ("llama", "qwen3", "granite")]


@pytest.fixture
def example(project, frameworks_python):
    copy_example(EXAMPLE, project.root)
    use_python(project, frameworks_python)
    return project


def test_the_suite_passes_on_a_cpu_and_each_overfit_is_ended_early(example):
    ran = example.run()
    assert_all_passed(ran, ["one-rank", "two-ranks", *OVERFITS])
    assert (ran.tests["one-rank"]["cases"]["passed"], ran.tests["two-ranks"]["cases"]["passed"]) == (6, 4)
    for name in OVERFITS:
        assert {"overfit", "recompiles"} <= set(checks_of(ran.tests[name], "passed"))
        assert "stopped the job early" in ran.tests[name]["reason"]


def test_a_trainium_runner_with_no_compiler_is_red_though_pytest_exits_0(example, frameworks_python, tmp_path):
    example.env |= Tools(tmp_path / "tools").neuron().env
    use_python(example, frameworks_python)
    ran = example.run("one-rank", "--target", "trainium")
    assert (ran.test["exit_code"], ran.test["cases"]["skipped"], ran.test["cases"]["passed"]) == (0, 6, 0)
    assert (ran.code, ran.test["status"]) == (3, "error")
    assert "skipped" in ran.test["reason"]


def test_a_recompilation_a_frozen_model_and_one_bad_rank_are_each_named(example):
    llama = {"matrix": None, "tags": None, "run": "python overfit.py llama"}
    shorter = ("overfit.py", "loss_of(tokens)", "loss_of(tokens if step < 5 else tokens[:, :-1].clone())")
    add_broken_twin(example, EXAMPLE, "broken-shape", "overfit", shorter, **llama)
    add_broken_twin(example, EXAMPLE, "broken-update", "overfit", ("overfit.py", "optimizer.step()", "pass"), **llama)
    sliced = ("tests/test_parallel.py", "tokens.chunk(ranks)[rank]", "tokens.chunk(ranks)[2 * rank]")
    add_broken_twin(example, EXAMPLE, "broken-rank", "two-ranks", sliced)

    ran = example.run("broken-*")
    assert (ran.code, set(ran.statuses.values())) == (1, {"failed"})
    shape, update, rank = (ran.tests[f"broken-{name}"] for name in ("shape", "update", "rank"))
    assert "recompiles" in checks_of(shape, "failed")
    assert "at step 5, is of loss: tensor 'tokens' size mismatch at index 1" in shape["reason"]
    assert checks_of(update, "failed") == ["overfit"]
    assert "it must be under 0.5 within 50" in update["reason"]
    # Rank 0 was waiting for it in a collective.
    assert rank["cases"]["passed"] == 0
    assert "IndexError" in ran.log("broken-rank")
