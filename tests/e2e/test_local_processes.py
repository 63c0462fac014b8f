"""When a job ends, nothing that it started is left, and nothing else is touched."""

import json
import signal
import subprocess
import uuid

import pytest

from tests.support.processes import is_running, marked_processes
from tests.support.project import wait_until
from tests.support.repository import commit

# It leaves the job's session, group and environment, ignores SIGTERM, and keeps the log's pipe open.
DAEMON = """
(setsid env -i "$(command -v bash)" -c 'trap "" TERM; echo $$ > daemon.pid; exec /bin/sleep 600' &)
until [ -s daemon.pid ]; do sleep 0.05; done
"""
TRAINS = "echo 'step 1 loss 2.0'\n"


def daemon_runs(project):
    return is_running(int((project.root / "daemon.pid").read_text()))


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    ("ending", "status"), [("", "passed"), ("echo 'step 2 loss nan'; trap '' TERM; sleep 600", "failed")]
)
def test_a_daemon_goes_with_its_job_and_a_bystander_stays(project, bystander, ending, status):
    project.suite({"tests": {"t": {"run": DAEMON + TRAINS + ending}}})
    assert project.run().test["status"] == status
    assert not daemon_runs(project)
    assert bystander.poll() is None


def test_one_job_ending_leaves_the_daemon_of_another(project):
    first = DAEMON + "until [ -e .traingate/runs/*/jobs/b/done.json ]; do sleep 0.05; done; kill -0 $(cat daemon.pid)\n"
    second = "until [ -s daemon.pid ]; do sleep 0.05; done\n"
    project.suite({"tests": {"a": {"run": first + TRAINS}, "b": {"run": second + TRAINS}}})
    assert project.run("--jobs", 2).statuses == {"a": "passed", "b": "passed"}


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_every_process_and_still_writes_the_results(project, number, code):
    mark = uuid.uuid4().hex
    stubborn = "trap '' TERM INT\n" + DAEMON + TRAINS + "sleep 600"
    project.suite({"tests": {"done": {"run": TRAINS}, "long": {"run": stubborn}, "later": {"run": TRAINS}}})
    process = project.start("run", "--json", env={"TEST_MARK": mark})
    wait_until(lambda: "loss" in project.live_log("long"))
    process.send_signal(number)
    process.send_signal(number)
    ran = project.finish(process)
    assert (ran.code, ran.json["status"]) == (code, "cancelled")
    assert ran.statuses == {"done": "passed", "long": "cancelled", "later": "cancelled"}
    assert ran.tests["long"]["metrics"]["loss"]["count"] == 1
    assert json.loads((ran.folder / "result.json").read_text()) == ran.json
    assert not daemon_runs(project)
    assert marked_processes(mark) == []
    assert project.cli("wait").code == 3


def test_sigkill_leaves_no_process_and_no_green_result(project):
    mark = uuid.uuid4().hex
    project.suite({"tests": {"done": {"run": TRAINS}, "long": {"run": DAEMON + TRAINS + "sleep 600"}}})
    process = project.start("run", env={"TEST_MARK": mark})
    wait_until(lambda: "loss" in project.live_log("long"))
    process.kill()
    project.finish(process)
    wait_until(lambda: not marked_processes(mark) and not daemon_runs(project), "the job's processes to go")
    (result,) = project.root.glob(".traingate/runs/*/result.json")
    assert json.loads(result.read_text())["status"] == "running"

    ran = project.cli("wait", "--json")
    assert (ran.code, ran.statuses) == (3, {"done": "passed", "long": "error"})
    assert "step 1 loss 2.0" in ran.log("long")


def test_cancel_ends_a_run_that_another_process_watches(project):
    project.suite({"tests": {"long": {"run": DAEMON + TRAINS + "sleep 600"}}})
    process = project.start("run", "--json")
    wait_until(lambda: "loss" in project.live_log("long"))
    assert project.cli("cancel").code == 0
    assert not daemon_runs(project)
    ran = project.finish(process)
    assert (ran.code, ran.test["status"]) == (3, "cancelled")


def test_what_a_job_sends_through_tee_is_not_lost(project):
    script = "exec > >(sleep 0.2; cat)\n" + TRAINS + "echo 'step 2 loss nan'"
    assert project.run("--", "bash", "-c", script).test["diagnosis"]["cause"] == "nan_loss"


def test_python_is_read_live_without_a_flush(project):
    project.write("train.py", "import time\nprint('step 1 loss nan')\ntime.sleep(600)\n")
    ran = project.run("--", "python", "train.py", env={"PYTHONUNBUFFERED": ""})
    assert (ran.test["diagnosis"]["cause"], ran.test["exit_code"]) == ("nan_loss", None)


@pytest.mark.parametrize(("edited", "status"), [(False, "passed"), (True, "error")])
def test_wait_starts_no_test_with_other_code_than_the_run_began_with(project, edited, status):
    project.suite({"tests": {"long": {"run": TRAINS + "sleep 600"}, "later": {"run": "bash train.sh"}}})
    commit(project.root, {"train.sh": TRAINS})
    process = project.start("run")
    wait_until(lambda: "loss" in project.live_log("long"))
    process.kill()
    project.finish(process)
    project.write("train.sh", TRAINS + "# mended\n" * edited)
    later = project.cli("wait", "--json").tests["later"]
    assert (later["status"], "has changed" in later["reason"]) == (status, edited)
