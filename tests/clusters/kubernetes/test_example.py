"""examples/tpu-e2e on the real Kubernetes, and the traps of the pipeline that it replaces.

The lab's TPUs are only counted, so the models train on plain PyTorch. A stand-in plays JobSet's controller.
"""

import json
import re
import signal
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.examples import assert_all_passed, checks_of, copy_example
from tests.support.kubernetes import JOBSET_CRD, NAMESPACE, jobset_stand_in
from tests.support.labs import public_frameworks
from tests.support.project import Project, wait_until
from tests.support.tools import unavailable

pytestmark = pytest.mark.xdist_group("kubernetes")

TOKEN = "hf_example0token"
PROFILE = 'cp -r profile "$TRAINGATE_OUTPUT"'
# Each plays Llama's real log back through `sed`, which costs far less than starting PyTorch again.
FAULTS = {
    "Never_Finished.8B": "/Finished/d",
    "no-duration": "s/| Step duration.*//",
    "nan": r"/^step 7 /s/loss [^ ]*/loss nan/",
    "only-eval": "s/loss/eval_loss/",
    "exponent": r"/^step 15 /s/loss [^ ]*/loss 0.47e+01/",
    "on-the-host": "s/Hardware: .*/Hardware: none/",
}


@pytest.fixture(scope="module")
def jobsets(cluster):
    if not JOBSET_CRD.exists():
        unavailable("set TRAINGATE_DEV_JOBSET_CRD to the file of JobSet's CRD")
    with jobset_stand_in(cluster) as seen:
        yield seen


@pytest.fixture(scope="module")
def example(cluster, jobsets, frameworks_python, tmp_path_factory):
    env = {"HF_TOKEN": TOKEN, "TORCH_XLA_IMAGE": cluster.image, "ARTIFACT_BUCKET": "unused", "TRAINGATE_ARCH": "cpu"}
    project = Project(tmp_path_factory.mktemp("example"), cluster.env | env)
    with public_frameworks(frameworks_python) as venv, project:
        copy_example("tpu-e2e", project.root)
        (packages,) = venv.glob("lib/python3*/site-packages")
        libraries = next(Path("/usr/lib").glob("*/libstdc++.so.6")).parent
        variables = {"PYTHONPATH": "/packages", "LD_LIBRARY_PATH": "/libraries", "OMP_NUM_THREADS": "1"}
        settings = {
            "context": "lab",
            "namespace": NAMESPACE,
            "queue": None,
            "artifacts": str(tmp_path_factory.mktemp("bucket")),
            "mounts": [f"{packages}:/packages:ro", f"{libraries}:/libraries:ro"],
            "pod": {"containers": [{"env": [{"name": name, "value": value} for name, value in variables.items()]}]},
        }
        used = project.cli("use", "tpu", *(f"{key}={json.dumps(value)}" for key, value in settings.items()))
        assert used.code == 0, used.out + used.err
        project.bucket = Path(settings["artifacts"])
        yield project
    cluster.assert_empty()


@pytest.fixture(scope="module")
def healthy(example, cluster, tmp_path_factory):
    """What `run --detach` said, and then `wait` in another folder."""
    submitted = example.run("--detach")
    with Project(tmp_path_factory.mktemp("elsewhere"), cluster.env) as elsewhere:
        waited = elsewhere.cli("wait", "--json", submitted.folder)
    waited.root = example.root
    return submitted, waited


@pytest.fixture(scope="module")
def trapped(example, healthy):
    example.write("llama.log", healthy[1].log("llama"))
    example.write("profile/step.trace.json", "{}")
    tests = {name: f"{PROFILE}; sed '{fault}' llama.log" for name, fault in FAULTS.items()}
    tests["no-profile"] = "cat llama.log"
    suite = YAML(typ="safe", pure=True).load(example.root / "traingate.yaml")
    suite["tests"] |= {name: {"extends": "_e2e", "run": script} for name, script in tests.items()}
    example.suite(suite)
    assert example.run("--detach", *tests).code == 0
    return example.cli("wait", "--json")


def test_doctor_finds_all_that_the_target_needs(example):
    checks = example.cli("doctor", "--json").json["checks"]
    assert [check for check in checks if check["status"] == "failed"] == []
    assert any("serves JobSets" in check["message"] for check in checks)


def test_submitting_is_not_passing(healthy):
    assert (healthy[0].json["status"], set(healthy[0].statuses.values())) == ("running", {"running"})


def test_another_process_sees_both_models_train(example, healthy):
    waited = healthy[1]
    assert_all_passed(waited, ["llama", "mixtral"])
    for name, test in waited.tests.items():
        assert {"steps", "step_time", "log", "files"} <= set(checks_of(test, "passed"))
        assert "aten::" in (waited.output(name) / "profile/step.trace.json").read_text()
        printed = re.findall(r"loss (\S+e-\d+)", waited.log(name))[-1]
        assert test["metrics"]["loss"]["last"] == [15, float(printed)]
    assert (example.bucket / waited.json["id"] / "result.json").exists()


@pytest.mark.parametrize(
    ("name", "status", "check", "words"),
    [
        ("Never_Finished.8B", "failed", "log", "Finished training run"),
        ("no-duration", "error", "step_time", "step_time"),
        ("no-profile", "failed", "files", "profile/"),
        ("nan", "failed", "finite", "NaN at step 7"),
        ("only-eval", "error", "loss", "loss"),
        ("exponent", "failed", "loss", "4.7"),
        ("on-the-host", "failed", "log", "Hardware: cpu"),
    ],
)
def test_a_job_that_exits_0_without_its_evidence_is_red(trapped, name, status, check, words):
    test = trapped.tests[name]
    assert (trapped.code, test["status"]) == (1, status), test["reason"]
    assert check in checks_of(test, "failed" if status == "failed" else "missing")
    assert words in test["reason"]


def test_jobsets_have_valid_names_and_no_token(trapped, jobsets):
    assert len(jobsets) >= 2 + len(trapped.tests)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name) for name in jobsets)
    assert TOKEN not in json.dumps(jobsets)


def test_step_time_bounds_learn_from_no_bad_run_and_allow_an_improvement(example, healthy):
    log = healthy[1].log("llama")
    for seconds in (0.99, 1.0, 1.01, 0.5, 1.3):
        example.write(f"{seconds}.log", re.sub(r"duration: \S+", f"duration: {seconds}", log))
    example.write("bad.log", re.sub(r"(step 7 \| loss) \S+", r"\1 nan", log))
    good = ("baseline", "from", "-o", "bounds.json", "0.99.log", "1.0.log", "1.01.log")
    refused = example.cli(*good, "bad.log")
    assert refused.code != 0
    assert "NaN at step 7" in refused.err
    assert not (example.root / "bounds.json").exists()

    assert example.cli(*good).code == 0
    faster, slower = example.cli("check", "--json", "--baseline", "bounds.json", "0.5.log", "1.3.log").tests.values()
    assert faster["status"] == "passed", faster["reason"]
    assert checks_of(slower, "failed") == ["baseline"]


def test_cancelling_the_wait_deletes_the_jobset(example, cluster):
    example.run("llama", "--detach", "--set", "run=echo step 1 loss 2.5 debug=$XLA_HLO_DEBUG $HF_TOKEN; sleep 900")
    waiting = example.start("wait", "--json")
    wait_until(lambda: "debug=1 ***" in example.live_log("llama"), "the live log, with what was forwarded", 300)
    assert TOKEN not in json.dumps(cluster.items("pods"))

    waiting.send_signal(signal.SIGINT)
    assert example.finish(waiting).code == 130
    wait_until(lambda: not cluster.items("jobsets"), "the JobSet to go")
