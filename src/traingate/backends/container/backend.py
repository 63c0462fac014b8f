"""The container backend."""

import asyncio
import re
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from traingate.backends import tools
from traingate.backends.base import Backend
from traingate.backends.container import images
from traingate.backends.container.command import first_input, image_of, run_command, volumes
from traingate.backends.launch import launch_script
from traingate.backends.machine import free_port, job_folders, remove_scratch, require_one_node
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError
from traingate.model.hardware import Probe
from traingate.model.launch import Ended, Event, Launch, Output, Queued, Started, Workspace
from traingate.model.target import ContainerTarget

_OUT_OF_MEMORY = "traingate-out-of-memory"  # entry.sh says this on the engine's standard error
_ENGINE_FAILED = 125
_NO_DRIVER = re.compile(r"device driver|CDI|nvidia-container|unknown or invalid runtime|custom device", re.I)
_STOP_S = 2.0


@dataclass
class _Container:
    port: int
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    client: asyncio.subprocess.Process | None = None
    removed: bool = False

    def signal(self, name: str) -> None:
        if self.client and self.client.stdin and not self.client.stdin.is_closing():
            self.client.stdin.write(f"{name}\n".encode())


class ContainerBackend(Backend[ContainerTarget]):
    on_this_machine = True

    def __init__(self, target: ContainerTarget, workspace: Workspace) -> None:
        super().__init__(target, workspace)
        self._containers: dict[str, _Container] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._present: set[str] = set()
        self._answers = False

    def plan(self, launch: Launch) -> str:
        require_one_node(launch.job)
        command = shlex.join(run_command(launch, self.target, self.workspace, port=29500))
        return f"{command}\n# Its standard input brings the secrets, and this script:\n{launch_script(launch)}"

    async def submit(self, launch: Launch) -> None:
        if launch.id in self._containers:
            return
        await self._require_engine()
        for folder in job_folders(launch, self.workspace).values():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InfrastructureError(f"can't make {folder}: {error.strerror}. Check `data_dir`.") from error
        for volume in volumes(launch, self.target, self.workspace):
            source = volume.partition(":")[0]
            if source.startswith("/") and not Path(source).exists():  # Docker would make an empty one, as root
                raise InfrastructureError(f"{source} does not exist, so it can't be mounted. Check `mounts`.")
        self._containers[launch.id] = _Container(free_port([other.port for other in self._containers.values()]))

    async def follow(self, launch: Launch) -> AsyncIterator[Event]:
        container = self._containers.get(launch.id)
        if not container:
            yield Ended(None, detail="traingate was killed while this job ran, and the container ended with it")
            return
        image = image_of(launch)
        if image not in self._present and not await images.is_present(self.target.engine, image):
            yield Queued(f"pulling {image}")
            await self._pull_unless_stopped(image, container)
        if container.stopped.is_set():
            yield Ended(None, detail="stopped before it started")
            return
        self._present.add(image)
        command = run_command(launch, self.target, self.workspace, container.port)
        client = container.client = await tools.spawn(command, stdin=asyncio.subprocess.PIPE)
        assert client.stdin and client.stdout and client.stderr  # noqa: PT018
        client.stdin.write(first_input(launch, self.workspace))
        if container.stopped.is_set():
            container.signal("TERM")
        complaints = asyncio.create_task(client.stderr.read())
        try:
            started = False
            while data := await client.stdout.read(1 << 18):
                if not started:
                    started = True
                    yield Started()
                yield Output(data)
            ended = self._ended(await client.wait(), (await complaints).decode(errors="replace"), started)
        finally:
            complaints.cancel()
        container.removed = ended.exit_code == 0
        yield ended

    async def stop(self, launch: Launch, *, stacks: bool = False) -> None:
        container = self._containers.get(launch.id)
        if not container:
            return await self._remove(launch.id)
        container.stopped.set()
        if stacks:
            container.signal("USR2")
            await asyncio.sleep(0.5)
        container.signal("TERM")
        if container.client:
            try:
                await asyncio.wait_for(container.client.wait(), _STOP_S)
            except TimeoutError:
                await self._remove(launch.id)
        return None

    async def collect(self, launch: Launch) -> None:
        container = self._containers.pop(launch.id, None)
        if container and container.client:
            if container.client.stdin:
                container.client.stdin.close()
            if not container.removed:  # the client may have died and left it
                await self._remove(launch.id)
            await tools.kill(container.client)

    async def close(self, *, finished: bool) -> None:
        if finished:
            remove_scratch(self.workspace)

    async def examine(self) -> list[Probe]:
        engine, image = self.target.engine, self.target.image
        try:
            await self._require_engine()
        except InfrastructureError as error:
            return [Probe(engine, "failed", str(error))]
        probes = [Probe(engine, "passed", "the engine answers")]
        if image and await images.is_present(engine, image):
            probes.append(Probe("image", "passed", f"{image} is on this machine"))
        elif image:
            probes.append(Probe("image", "skipped", f"{image} is not on this machine; the first run pulls it"))
        return probes

    async def _require_engine(self) -> None:
        async with self._turns[""]:
            if self._answers:
                return
            engine = self.target.engine
            done = await tools.call([engine, "version"], timeout=25)
            if done.code:
                why = done.err.splitlines()[-1] if done.err else f"exit code {done.code}"
                raise InfrastructureError(f"{engine} can't be used; start it, or check that you may use it ({why}).")
            self._answers = True

    async def _pull_unless_stopped(self, image: str, container: _Container) -> None:
        async def pull() -> None:
            async with self._turns[image]:
                if image not in self._present:
                    login = self.target.registry
                    password = self.workspace.secrets.get(login.password_secret) if login else None
                    await images.pull(self.target, image, password)
                    self._present.add(image)

        pulling, stopping = asyncio.create_task(pull()), asyncio.create_task(container.stopped.wait())
        try:
            await asyncio.wait([pulling, stopping], return_when=asyncio.FIRST_COMPLETED)
            if pulling.done():
                pulling.result()
        finally:
            pulling.cancel()
            stopping.cancel()

    def _ended(self, code: int, complaints: str, started: bool) -> Ended:
        if code and _OUT_OF_MEMORY in complaints:
            return Ended(code, Cause.HOST_OOM, "the container ran out of memory")
        said = " ".join(complaints.replace(_OUT_OF_MEMORY, "").split())
        if code < 0 or not started or (code == _ENGINE_FAILED and said):  # the script always prints a mark
            cause = Cause.DRIVER if _NO_DRIVER.search(said) else None
            detail = f"{self.target.engine} could not run the container (its image needs bash): {said or code}"
            return Ended(None, cause, detail, permanent=True)
        return Ended(code)

    async def _remove(self, name: str) -> None:
        now = ["--time=0"] if self.target.engine == "podman" else []  # it would wait 10 s before it kills
        with suppress(InfrastructureError):  # with no engine, there is no container either
            await tools.call([self.target.engine, "rm", "--force", *now, name], timeout=30)
