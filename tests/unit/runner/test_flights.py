"""What the runner makes of a cluster that misbehaves at the worst moment. A scripted backend stands in for it."""

import asyncio
from contextlib import nullcontext

import pytest

from traingate.backends.base import Backend
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError
from traingate.model.launch import Ended, Output, Requeued, Started
from traingate.model.progress import Unobserved
from traingate.runner import context
from traingate.runner.options import RunOptions
from traingate.runner.pickup import pick_up
from traingate.runner.planning import plan_run
from traingate.runner.run import execute
from traingate.store.runs import RunFolder


class Scripted(Backend):
    outlives_runner = True
    turns = ("step 1 loss 2.0\n",)  # the log of each time that the scheduler starts it
    reachable = True

    def plan(self, launch):
        return ""

    async def submit(self, launch):
        pass

    async def follow(self, launch):
        self._reach()
        for number, log in enumerate(self.turns):
            if number:
                yield Requeued(Cause.NODE_FAILURE, "the node died")
            yield Started()
            yield Output(log.encode())
        yield Output(f"\x1e{launch.id} exit 0\n".encode())
        yield Ended(0)

    async def stop(self, launch, *, stacks=False):
        self._reach()

    async def collect(self, launch):
        self._reach()

    async def close(self, *, finished):
        pass

    def _reach(self):
        if not self.reachable:
            raise InfrastructureError("the cluster is out of reach", Cause.NETWORK)


@pytest.fixture
def run(project, monkeypatch):
    def run(backend, tests=None, **options):
        monkeypatch.setattr(context, "open_backend", backend)
        targets = {"hpc": {"backend": "slurm", "arch": "cpu"}}
        file = project.suite({"targets": targets, "tests": tests or {"t": {"run": "train"}}})
        return execute(plan_run(RunOptions(file=file, target="hpc", **options)), Unobserved())

    return run


def wait(folder):
    return pick_up(folder, lambda _: nullcontext(Unobserved())).result


def test_a_job_whose_output_is_lost_neither_passes_nor_is_blamed(run):
    class LosesOutput(Scripted):
        async def collect(self, launch):
            raise InfrastructureError("tar failed")

    tests = {"plain": {"run": "train"}, "saves": {"run": "train", "checks": {"files": ["model.pt"]}}}
    assert [test.status for test in run(LosesOutput, tests).result.tests] == ["error", "error"]


def test_a_cancel_while_the_output_is_fetched_is_no_pass(run):
    class SlowToCollect(Scripted):
        async def collect(self, launch):
            folder = RunFolder.find(self.workspace.root, None)
            if folder.cancel_requested():
                raise InfrastructureError("cut short")
            folder.request_cancel()
            await asyncio.sleep(600)

    assert run(SlowToCollect).result.exit_code == 3


def test_a_nan_stands_when_the_requeued_job_passes_and_its_output_is_still_masked(run, monkeypatch):
    class Requeues(Scripted):
        turns = ("step 1 loss nan\n", "step 1 loss 2.0\n")

        async def collect(self, launch):
            (launch.output / "token").write_text("hunter2")

    monkeypatch.setenv("TOKEN", "hunter2")
    finished = run(Requeues, {"t": {"run": "train", "secrets": ["TOKEN"]}})
    assert finished.result.tests[0].diagnosis.cause == "nan_loss"
    assert [path.read_text() for path in finished.folder.path.rglob("token")] == ["*******"]


def test_a_wait_that_cannot_reach_the_cluster_leaves_the_run_for_the_next(run, monkeypatch):
    folder = run(Scripted, detach=True).folder
    with monkeypatch.context() as offline:
        offline.setattr(Scripted, "reachable", False)
        assert wait(folder).status == "error"
    assert wait(folder).status == "passed"


def test_a_wait_that_judges_the_stored_log_still_tells_setup_from_the_test(run):
    class OnlySetupPrints(Scripted):
        async def follow(self, launch):
            yield Output(f"step 1 loss 2.0\n\x1e{launch.id} started\n\x1e{launch.id} exit 0\n".encode())
            yield Ended(0)

    folder = run(OnlySetupPrints, {"t": {"setup": "warm up", "run": "true"}}).folder
    (folder.test_dir("t") / "done.json").unlink()  # as if traingate had been killed just before it wrote this
    (test,) = wait(folder).tests
    assert (test.status, test.exit_code, test.metrics) == ("error", 0, {})


def test_a_fault_of_traingate_in_one_test_costs_no_other_result(run):
    class Buggy(Scripted):
        async def submit(self, launch):
            assert launch.job.name != "odd"

    result = run(Buggy, {"odd": {"run": "train"}, "fine": {"run": "train"}}).result
    assert [test.status for test in result.tests] == ["error", "passed"]
