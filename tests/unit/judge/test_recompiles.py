from dataclasses import replace

import pytest

from tests.support.judging import EXITED_WELL, finding_of, job_of, losses, text, verdict_of
from traingate.judge import job_env
from traingate.model.causes import Cause
from traingate.model.outcome import Outcome, Stop


def jax(batch, function="train_step", parameters=2, prefix=""):
    shapes = ", ".join(f"ShapedArray(float32[{shape}])" for shape in ["16,64"] * parameters + [f"{batch},16"])
    return f"{prefix}Compiling jit({function}) with global shapes and types ({shapes}). Argument mapping: ().\n"


TORCH_FIRST = "I0101 00:00:00.1 7 symbolic_convert.py:5] [0/0] Step 1: torchdynamo start tracing forward m.py:4\n"
TORCH = text("""
    V0101 00:00:01.1 7 guards.py:5] [0/1] [__recompiles] Recompiling function forward in m.py:4
    V0101 00:00:01.1 7 guards.py:5] [0/1] [__recompiles]     triggered by the following guard failure(s):
    V0101 00:00:01.1 7 guards.py:5] [0/1] [__recompiles]     - 0/0: tensor 'x' size mismatch. expected 8, actual 9
""")
XLA = text("""
    Compilation Analysis: Compilation Cause
    Compilation Analysis:   user torch_xla.sync
    Compilation Analysis:   sync (/lib/torch_xla/torch_xla.py:87)
    Compilation Analysis:   fit (/src/train.py:5)
""")
NEURON = "Compiler status PASS\n"
BEFORE, AFTER = losses(5, 4, 3, 2), losses(1.5, 1, first=5)


def recompiles(log, limit=0, **keys):
    return finding_of("recompiles", log, checks={"recompiles": limit}, **keys)


@pytest.mark.parametrize(
    ("first", "again", "words"),
    [
        (jax(8), jax(9), "is of train_step: float32[8,16] became float32[9,16]"),
        (jax(8, parameters=300), jax(9, parameters=300), "is of train_step: float32[8,16] became float32[9,16]"),
        (TORCH_FIRST, TORCH, "is of forward: tensor 'x' size mismatch. expected 8, actual 9"),
        (XLA, XLA, "is of fit"),
        (XLA + NEURON, XLA + NEURON, "is of fit"),
        ("Using a cached neff at /tmp/a.neff\n", NEURON, "is of a new graph"),
    ],
    ids=["jax", "jax with many parameters", "torch", "torch_xla", "torch_xla on neuron", "neuron"],
)
def test_a_compilation_after_warm_up_is_counted_and_named(first, again, words):
    log = first + BEFORE + again + AFTER
    assert recompiles(log).message.endswith(f"the limit is 0. The first, at step 5, {words}")
    assert [recompiles(log).status, recompiles(log, 1).status] == ["failed", "passed"]
    assert recompiles(first + BEFORE + AFTER).status == "passed"


def test_the_second_step_may_compile_unless_the_warm_up_is_one():
    log = jax(8) + losses(5) + jax(8) + losses(4, 3, 2, first=2)
    assert [recompiles(log).status, recompiles(log, warmup=1).status] == ["passed", "failed"]


def test_the_training_step_is_named_rather_than_jaxs_helpers():
    assert "train_step" in recompiles(jax(8) + BEFORE + jax(9, "multiply", 0) + jax(9) + AFTER).message


def test_helpers_that_jax_compiles_after_the_last_step_are_not_counted():
    assert recompiles(jax(8) + BEFORE + jax(1, "_mean", 0)).status == "passed"
    assert recompiles(jax(8) + BEFORE + jax(9)).status == "failed"


def test_ranks_that_compile_together_count_once():
    again = jax(9, prefix="[rank 0] ") + jax(9, prefix="[rank 1] ")
    log = losses(5, 4, 3, rank=0) + again + losses(2, first=4, rank=0)
    assert verdict_of(log, replace(EXITED_WELL, ranks=2), checks={"recompiles": 1}).status == "passed"


def test_more_compilations_than_the_readers_keep_are_all_counted():
    log = "".join(jax(step) + losses(2, first=step) for step in range(1, 803))
    assert recompiles(log, 799).message.startswith("800 compilations")


@pytest.mark.parametrize("log", [BEFORE, jax(8), jax(8) + losses(5, 4)])
def test_without_compile_logging_or_steps_after_warm_up_the_evidence_is_missing(log):
    assert recompiles(log).status == "missing"


def test_a_timeout_says_that_the_job_was_recompiling():
    outcome = Outcome(watched=True, stop=Stop.LIMIT, cause=Cause.TIME_LIMIT, detail="it ran for 1h")
    verdict = verdict_of(jax(8) + BEFORE + jax(9), outcome, checks={"recompiles": 0})
    assert ("train_step" in verdict.reason, "recompiling" in verdict.diagnosis.advice) == (True, True)


def test_the_check_turns_logging_on_and_keeps_the_users_own():
    assert job_env(job_of()) == {}
    env = job_env(job_of(checks={"recompiles": 0}, env={"TORCH_LOGS": "graph_breaks"}))
    assert (env["JAX_LOG_COMPILES"], env["TORCH_LOGS"].split(",")[:2]) == ("1", ["graph_breaks", "recompiles"])
