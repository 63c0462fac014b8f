"""The Slurm backend: where the scripts, the login node and the poller meet."""

import asyncio
import io
import os
import re
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path

from traingate.backends.base import Backend
from traingate.backends.limits import ORPHAN, RECONNECT
from traingate.backends.slurm import layout, request
from traingate.backends.slurm.doctor import examine
from traingate.backends.slurm.images import login_files
from traingate.backends.slurm.login import Login
from traingate.backends.slurm.poller import Poller
from traingate.backends.slurm.scripts import job_script, node_script
from traingate.backends.slurm.story import Story
from traingate.backends.slurm.together import Together
from traingate.backends.tree import pack_tree, unpack_output
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError, UsageError
from traingate.model.hardware import Probe
from traingate.model.launch import Connection, Ended, Event, Launch, Requeued, Workspace
from traingate.model.target import SlurmTarget

# sshd allows ten sessions on a connection. The connection's own, a poll, a submission, a stop and a removal take five.
TRANSFERS = 4
SLOW_POLL = 4.0  # a silence this long is no longer the job's
FIRST_ANSWER = 20.0  # how long `--detach` waits for Slurm's first word on a job
BUSY_CONTROLLER = re.compile("Socket timed out|Unable to contact|temporarily una|Zero Bytes were")
QUEUE_IS_FULL = re.compile("MaxSubmit|GrpSubmit")
QUEUE_IS_FULL_PAUSE = 15.0


class SlurmBackend(Backend[SlurmTarget]):
    outlives_runner = True
    keeps_tree = True

    def __init__(self, target: SlurmTarget, workspace: Workspace) -> None:
        super().__init__(target, workspace)
        self._options = request.target_options(target)
        variables = {
            "run": layout.run_folder(target, workspace),
            "project": workspace.project,
            "record": layout.RECORD,
            "clusters": request.value_of(self._options, "--clusters", "-M") or "",
            "hidden": _holders_of(workspace.secrets),
        }
        self._login = Login(target, workspace.root, variables)
        self._poller = Poller(self._login)
        self._secrets = dict(workspace.secrets)
        self._stories: dict[str, Story] = {}
        self._shipments = Together(self._ship_all)
        self._shipped: set[str] = set()
        self._unsent: set[str] = set()  # failed before they got there, so there is nothing to stop or collect
        self._submissions = Together(self._submit_all)
        self._stops = Together(self._stop_all)
        self._removals = Together(self._remove_all)
        self._transfers = asyncio.Semaphore(TRANSFERS)
        self._used = False

    def plan(self, launch: Launch) -> str:
        if re.search(r"^-|\s", self.target.host or ""):
            raise UsageError(f"`host` is {self.target.host!r}; write HOST or USER@HOST, and the rest in `ssh_config`.")
        RECONNECT.seconds()
        files = self._files(launch)
        return f"{files['job.sh']}\n# ---- node.sh, which is sent beside this script ----\n{files['node.sh']}"

    async def submit(self, launch: Launch) -> None:
        self._used = True
        if layout.tree_name(launch, self.workspace) not in self._shipped:
            try:
                await self._shipments.ask(launch)
            except InfrastructureError:
                self._unsent.add(launch.id)
                raise
        give_up = time.monotonic() + launch.job.queue_timeout
        while said := (await self._submissions.ask(launch)).get(launch.id):
            if QUEUE_IS_FULL.search(said) and time.monotonic() < give_up:
                await asyncio.sleep(QUEUE_IS_FULL_PAUSE)
            elif BUSY_CONTROLLER.search(said):
                message = f"Slurm on {self._login.name} did not answer ({said})."
                raise InfrastructureError(message, Cause.NETWORK, permanent=False)
            else:
                raise InfrastructureError(f"Slurm on {self._login.name} refused the job: {said}.")
        if self.workspace.detached:
            await self._refuse_if_hopeless(launch)

    async def follow(self, launch: Launch) -> AsyncIterator[Event]:
        self._used = True
        story = self._stories[launch.id] = self._new_story(launch)
        in_touch = True
        while True:
            answer, asked = self._poller.look(launch.id, self._name(launch), story), time.monotonic()
            try:
                while not (await asyncio.wait([answer], timeout=0.5))[0]:
                    if in_touch and (self._login.trouble or time.monotonic() - asked > SLOW_POLL):
                        in_touch = False
                        yield Connection(up=False, detail=self._login.trouble or f"waiting for {self._login.name}")
            finally:
                answer.cancel()
            if not in_touch:
                in_touch = True
                yield Connection(up=True)
            for event in story.advance(answer.result()):
                if isinstance(event, Requeued):
                    with tempfile.TemporaryDirectory(prefix="traingate-output-") as folder:
                        await self._fetch(launch, Path(folder), turn=str(story.turn_number))
                        yield replace(event, output=Path(folder))
                elif isinstance(event, Ended):
                    if story.hopeless:
                        await self.stop(launch)
                    yield event
                    return
                else:
                    yield event

    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        self._used = True
        if launch.id not in self._unsent:
            await self._stops.ask((launch, stacks))

    async def collect(self, launch: Launch) -> None:
        self._used = True
        self._stories.pop(launch.id, None)
        if launch.id in self._unsent:
            return
        await self._fetch(launch, launch.output)
        await self._removals.ask(launch)

    async def close(self, *, finished: bool) -> None:
        try:
            for part in (self._poller, self._shipments, self._submissions, self._stops, self._removals):
                await part.close()
            if finished and self._used and not self._login.never_reached:
                await self._login.run("finish")
        finally:
            await self._login.close()

    async def recall_secrets(self, launch: Launch) -> Mapping[str, str]:
        if not launch.job.secrets:
            return {}
        async with self._transfers:
            entries = (await self._login.run("recall", launch=launch.id)).split(b"\0")
        recalled = dict(os.fsdecode(entry).split("=", 1) for entry in entries if b"=" in entry)
        self._secrets = recalled | self._secrets  # for the job's further attempts
        return recalled

    async def cancel_orphans(self) -> list[str]:
        return (await self._login.run("orphans", silence=f"{ORPHAN.seconds():.0f}")).decode(errors="replace").split()

    async def examine(self) -> list[Probe]:
        return await examine(self._login, self.target)

    def _name(self, launch: Launch) -> str:
        return layout.job_name(launch, self.workspace)

    def _new_story(self, launch: Launch) -> Story:
        self._poller.stir()
        return Story(launch.job, one_partition="," not in (request.value_of(self._options, "--partition", "-p") or ""))

    async def _refuse_if_hopeless(self, launch: Launch) -> None:
        """Nobody will follow a detached job, and so see that it can never start."""
        story, give_up = self._new_story(launch), time.monotonic() + FIRST_ANSWER
        while time.monotonic() < give_up:
            sight = await self._poller.look(launch.id, self._name(launch), story)
            for event in story.advance(sight):
                if story.hopeless and isinstance(event, Ended):
                    await self.stop(launch)
                    raise InfrastructureError(event.detail, event.cause)
            if sight.row:
                return

    async def _fetch(self, launch: Launch, into: Path, turn: str = "") -> None:
        async with self._transfers:
            with tempfile.NamedTemporaryFile(prefix="traingate-output-") as archive:
                await self._login.transfer("fetch", {"launch": launch.id, "turn": turn}, receive=archive)
                await asyncio.to_thread(unpack_output, Path(archive.name), into)

    def _files(self, launch: Launch) -> dict[str, str]:
        secrets = {name: self._secrets[name] for name in launch.job.secrets if name in self._secrets}
        return {
            "job.sh": job_script(launch, self.target, self.workspace),
            "node.sh": node_script(launch),
            "name": self._name(launch),
            "secrets": "".join(f"{name}={value}\0" for name, value in secrets.items()),
            **login_files(launch.job, self.target, self._secrets),
        }

    async def _ship_all(self, launches: list[Launch]) -> None:
        detached = "yes" if self.workspace.detached else ""
        there = set((await self._login.run("open", detached=detached)).decode(errors="replace").split())
        self._shipped |= {name for name in there if name.startswith("tree")}
        for launch in launches:
            name = layout.tree_name(launch, self.workspace)
            if name in self._shipped or not there.isdisjoint((f"job-{launch.id}", f"closed-{launch.id}")):
                continue
            if not launch.tree.is_dir():
                raise InfrastructureError(f"{launch.tree} is not on this machine, so the test can't be sent; run anew.")
            with tempfile.NamedTemporaryFile(prefix="traingate-tree-") as archive:
                await asyncio.to_thread(pack_tree, launch.tree, Path(archive.name))
                await self._login.transfer("ship", {"tree": name}, send=archive)
            self._shipped.add(name)

    async def _submit_all(self, launches: list[Launch]) -> dict[str, str]:
        """Return what Slurm said to each launch that it refused."""
        files = {f"job-{launch.id}/{name}": text for launch in launches for name, text in self._files(launch).items()}
        set_here = [key.upper() for key in ("partition", "account", "qos") if getattr(self.target, key)]
        variables = {"launches": [launch.id for launch in launches], "overruled": [f"SBATCH_{k}" for k in set_here]}
        answer = io.BytesIO()
        await self._login.transfer("submit", variables, send=_archive(files), receive=answer)
        lines = answer.getvalue().decode(errors="replace").splitlines()
        return {key: said for key, _, said in (line.partition(" ") for line in lines)}

    async def _stop_all(self, requests: list[tuple[Launch, bool]]) -> None:
        await self._login.run(
            "stop",
            launches=[launch.id for launch, _ in requests],
            stacks=[launch.id for launch, stacks in requests if stacks],
        )
        for launch, _ in requests:
            if story := self._stories.get(launch.id):
                story.stopped = True
        self._poller.stir()

    async def _remove_all(self, launches: list[Launch]) -> None:
        await self._login.run("remove", launches=[launch.id for launch in launches])


def _holders_of(secrets: Mapping[str, str]) -> list[str]:
    """The variables that must not reach `sbatch`, which keeps a copy of its environment in Slurm's records."""
    values = [value for value in secrets.values() if len(value) >= 8]
    holders = {name for name, text in os.environ.items() if any(value in text for value in values)}
    return sorted(name for name in (holders - {"PATH", "HOME"}) | set(secrets) if name.isidentifier())


def _archive(files: Mapping[str, str]) -> io.BytesIO:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in files.items():
            data = os.fsencode(text)
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600
            tar.addfile(member, io.BytesIO(data))
    return archive
