"""The local backend."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator

from traingate.backends.base import Backend
from traingate.backends.launch import launch_script, ranks_per_node
from traingate.backends.local.keeper import FIRST_PIPE
from traingate.backends.local.processes import MOST_RANK_PIPES, Keeper, KeptScript
from traingate.backends.machine import free_port, job_folders, remove_scratch, require_one_node
from traingate.model.errors import InfrastructureError
from traingate.model.hardware import Probe
from traingate.model.launch import Ended, Event, Launch, Started, Workspace
from traingate.model.target import LocalTarget


class LocalBackend(Backend[LocalTarget]):
    on_this_machine = True

    def __init__(self, target: LocalTarget, workspace: Workspace) -> None:
        super().__init__(target, workspace)
        self._keepers: list[Keeper] = []
        self._scripts: dict[str, KeptScript] = {}
        self._ports: dict[str, int] = {}
        self._environ = dict(os.environ)

    def plan(self, launch: Launch) -> str:
        require_one_node(launch.job)
        return launch_script(launch)

    async def submit(self, launch: Launch) -> None:
        if launch.id in self._scripts:
            return
        folders = job_folders(launch, self.workspace)
        self._ports[launch.id] = free_port(self._ports.values())
        env = self._environ | {name: str(path) for name, path in folders.items()}
        env |= {
            "TRAINGATE_MASTER_ADDR": "127.0.0.1",
            "TRAINGATE_MASTER_PORT": str(self._ports[launch.id]),
            "TRAINGATE_NODE_RANK": "0",
            "TRAINGATE_PYTHON": sys.executable,
        }
        # A pipe for each rank is far quicker than the script's own labelling, which reads a byte at a time.
        ranks = ranks_per_node(launch.job) or 1
        pipes = ranks if 1 < ranks <= MOST_RANK_PIPES else 0
        env["TRAINGATE_FIRST_PIPE"] = str(FIRST_PIPE) if pipes else ""
        try:
            folders["TRAINGATE_SCRATCH"].mkdir(parents=True, exist_ok=True)
            self._scripts[launch.id] = await self._idle_keeper().start(launch_script(launch), launch.tree, env, pipes)
        except OSError as error:
            raise InfrastructureError(f"can't start {launch.job.name} on this machine: {error}.") from error

    async def follow(self, launch: Launch) -> AsyncIterator[Event]:
        if launch.id not in self._scripts:
            yield Ended(None, detail="traingate was killed while this job ran, and the job ended with it")
            return
        yield Started()
        async for event in self._scripts[launch.id].events():
            yield event

    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        if script := self._scripts.get(launch.id):
            if stacks:
                script.signal(signal.SIGUSR2)
                await asyncio.sleep(0.4)
            script.signal(signal.SIGTERM)

    async def collect(self, launch: Launch) -> None:
        self._ports.pop(launch.id, None)
        if script := self._scripts.pop(launch.id, None):
            script.close()

    async def close(self, *, finished: bool) -> None:
        while self._scripts:
            self._scripts.popitem()[1].close()
        while self._keepers:
            self._keepers.pop().close()
        if finished:
            remove_scratch(self.workspace)

    async def examine(self) -> list[Probe]:
        if bash := shutil.which("bash"):
            return [Probe("bash", "passed", bash)]
        return [Probe("bash", "failed", "every job is started by bash, which is not on PATH. Install it.")]

    def _idle_keeper(self) -> Keeper:
        keeper = next((keeper for keeper in self._keepers if keeper.is_idle), None)
        if not keeper:
            self._keepers.append(keeper := Keeper())
        return keeper
