"""examples/benchmark-suite in environments that uv really builds, and the faults that its original let pass.

The GPUs are a stand-in `nvidia-smi`.
"""

import math
import os
import subprocess

import pytest

from tests.support.examples import add_broken_twin, assert_all_passed, checks_of, copy_example, edit
from tests.support.vendor_tools import Tools

EXAMPLE = "benchmark-suite"
REPORT = '        print(f"step {observation'


@pytest.fixture
def example(project):
    copy_example(EXAMPLE, project.root)
    return project


def with_gpus(project, folder, load):
    header = "index, uuid, name, memory.total, driver_version, utilization.gpu, mig.mode.current, "
    header += "memory.used, power.draw"
    rows = [f"{n}, GPU-{n}, NVIDIA L4, 23034 MiB, 590.48.01, {load}, Disabled, 1024 MiB, 60 W" for n in range(2)]
    project.env |= Tools(folder).table("nvidia-smi", "\n".join([header, *rows])).env


def summary(project):
    printed = project.cli("summary", "--json").json
    return printed["score"], {row["name"]: row for row in printed["tests"]}


def test_pin_install_prepare_run_and_summary_on_a_cpu(example):
    locks = {path: path.read_text() for path in example.root.glob("locks/*")}
    for command in (["pin"], ["install", "--target", "cpu"], ["prepare", "--target", "cpu"]):
        done = example.cli(*command)
        assert done.code == 0, done.out + done.err
    assert {path: path.read_text() for path in example.root.glob("locks/*")} == locks

    ran = example.run("--target", "cpu", "--set", "checks.device_load=null")
    assert_all_passed(ran, ["pins", "mlp", "recommender", "rnn", "attention"])
    assert "install" not in ran.err
    assert ["autograd" in ran.tests[name]["environment"]["packages"] for name in ("mlp", "rnn")] == [False, True]

    score, rows = summary(example)
    del rows["pins"]
    processes = {name: (row["processes"], row["failures"]) for name, row in rows.items()}
    assert processes == {"mlp": (2, 0), "recommender": (2, 0), "rnn": (2, 0), "attention": (1, 0)}
    assert rows["mlp"]["score"] == pytest.approx(2 * rows["mlp"]["throughput"]["mean"])
    assert score == pytest.approx(math.prod(row["score"] ** (row["weight"] / 5) for row in rows.values()))


def before_report(statement):
    return ("harness.py", REPORT, f"        {statement}\n{REPORT}")


SECOND_COPY = "os.environ['TRAINGATE_COPY'] == '1'"
# name: (the fault, the test's status, the check that names it)
FAULTS = {
    "nan-first": (before_report("loss = np.nan if observation == 1 else loss"), "failed", "finite"),
    "nan-at-the-stop": (before_report("loss = np.nan if observation == 30 else loss"), "failed", "finite"),
    "infinite": (before_report("loss = np.inf"), "failed", "finite"),
    "huge": (before_report("loss = 1e9"), "failed", "divergence"),
    "no-loss": (("harness.py", " | loss {loss:.4g}", ""), "error", "loss"),
    "no-rate": (before_report("rate = 0"), "failed", "throughput"),
    "silent-copy": (before_report(f"if {SECOND_COPY} or observation > 30: return"), "error", "copies"),
    "quits": (before_report("if observation > 10: return"), "failed", "steps"),
    "cut-off": (before_report("if observation > 10: os.kill(os.getpid(), 9)"), "error", "exit_code"),
}


def test_each_fault_is_red_for_its_reason_and_stays_in_the_summary(example, tmp_path):
    with_gpus(example, tmp_path / "tools", "90 %")
    for name, (fault, _, _) in FAULTS.items():
        add_broken_twin(example, EXAMPLE, name, "mlp", fault)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"}) as bystander:
        apps = f'[[ $* == *compute-apps* ]] && echo {bystander.pid} && exit\nexec "$0.real" "$@"'
        (tmp_path / "tools/nvidia-smi").rename(tmp_path / "tools/nvidia-smi.real")
        Tools(tmp_path / "tools").script("nvidia-smi", apps)
        ran = example.run("--target", "cuda", "mlp", *FAULTS)
        assert bystander.poll() is None, "somebody else's process on the GPU was signalled"

    assert ran.code == 1
    assert "device_load" in checks_of(ran.tests["mlp"], "passed")
    assert ran.statuses == {"mlp": "passed"} | {name: status for name, (_, status, _) in FAULTS.items()}
    for name, (_, _, check) in FAULTS.items():
        assert check in checks_of(ran.tests[name], "failed") + checks_of(ran.tests[name], "missing"), name

    score, rows = summary(example)
    assert score == 0
    assert [name for name, row in rows.items() if not row["failures"]] == ["mlp"]
    assert [rows[name]["failures"] for name in ("cut-off", "silent-copy")] == [2, 1]


@pytest.mark.parametrize(("load", "status", "check"), [("3 %", "failed", "failed"), ("[N/A]", "error", "missing")])
def test_an_idle_device_and_one_that_gives_no_samples_are_red(example, tmp_path, load, status, check):
    with_gpus(example, tmp_path / "tools", load)
    test = example.run("--target", "cuda", "mlp").test
    assert (test["status"], checks_of(test, check)) == (status, ["device_load"])


def test_drift_in_another_vendors_pins_fails_the_run(example):
    edit(example.root / "constraints/rocm.txt", "numpy<2.4", "numpy<2.3")
    ran = example.run("--target", "cpu", "pins")
    assert (ran.code, ran.test["status"]) == (1, "failed")
    assert "locks/numpy.rocm.txt" in ran.log()
    assert "+numpy==2.2." in ran.log()
