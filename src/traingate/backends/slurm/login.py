"""Run bash on the login node, and carry on when the connection drops."""

import asyncio
import contextlib
import io
import os
import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from traingate.backends import tools
from traingate.backends.launch import packaged_script
from traingate.backends.limits import RECONNECT
from traingate.backends.slurm.ssh import Ssh
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError
from traingate.model.target import SlurmTarget
from traingate.model.units import duration_text

BEGINS = b"traingate-begins\n"  # what comes before it was printed by the user's start-up files
SSH_FAILED = 255
ANSWER_TIMEOUT = 180.0
FIRST_GRACE = 8.0  # with the last try's own limit, an unreachable host is reported within 30 s
REFUSAL_STANDS = 30.0  # a test whose turn comes later than this tries for itself
WRONG_ADDRESS = re.compile("Connection refused|Name or service not known|nodename nor servname")
HUNG_UP = re.compile("Connection (closed|reset)|dropped the connection")  # so the address is right, and a retry may do
SSH_SAYS = re.compile(r"^(?:ssh|mux_|client_loop|kex_|Connection |Timeout, ).*", re.MULTILINE)
CHUNK = 1 << 18

Variables = Mapping[str, str | Sequence[str]]


class DroppedError(Exception):
    """The connection failed; the script may or may not have run."""


class Login:
    """Runs the scripts of remote/, each of which is safe to run twice.

    Scripts and data travel on standard input, so no command line and no login shell sees a user's text.
    """

    def __init__(self, target: SlurmTarget, root: Path, variables: Variables) -> None:
        config = _found(os.path.expanduser(target.ssh_config), root) if target.ssh_config else None
        self.name = target.host or "this machine"
        self.trouble: str | None = None  # why the login node is out of reach just now
        self._ssh = Ssh(target.host, config) if target.host else None
        self._variables = variables
        self._bash = "bash -s"
        self._greeted = False
        self._connecting: asyncio.Task[None] | None = None
        self._refused_until = 0.0
        self._down_since: float | None = None
        self._given_up: InfrastructureError | None = None

    @property
    def never_reached(self) -> bool:
        return self._given_up is not None and not self._greeted

    async def run(self, script: str, **variables: str | Sequence[str]) -> bytes:
        answer = io.BytesIO()
        await self.transfer(script, variables, receive=answer, timeout=ANSWER_TIMEOUT)
        return answer.getvalue()

    async def transfer(
        self,
        script: str,
        variables: Variables,
        *,
        send: IO[bytes] | None = None,
        receive: IO[bytes] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Run a script with `send` as its input and `receive` as its output, from their starts at each try."""
        text = _program(script, {**self._variables, **variables})
        pause = 0.5
        while True:
            try:
                await self._connect()
                code, said = await self._exchange(text, send or io.BytesIO(), receive or io.BytesIO(), timeout)
                break
            except DroppedError as error:
                self._note(str(error))
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 5.0)
        self.trouble = self._down_since = None
        if code:
            cause = Cause.DISK_FULL if re.search("No space left|[Qq]uota exceeded", said) else None
            raise InfrastructureError(f"On {self.name}, {_complaint(said, code)}.", cause)

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            await asyncio.gather(self._connecting, return_exceptions=True)
            self._connecting = None
        if self._ssh:
            await self._ssh.close()

    def _note(self, trouble: str) -> None:
        self.trouble = f"reconnecting to {self.name}"
        self._down_since = self._down_since or time.monotonic()
        if time.monotonic() - self._down_since > (limit := RECONNECT.seconds()):
            self._given_up = InfrastructureError(
                f"The connection to {self.name} was lost and did not come back within {duration_text(limit)} "
                f"({trouble.rstrip('.')}); `traingate cancel --orphans` ends the jobs that are left there.",
                Cause.NETWORK,
            )
            raise self._given_up

    async def _connect(self) -> None:
        """All callers share one try."""
        if self.never_reached and time.monotonic() > self._refused_until:
            self._given_up = self._connecting = None
        if self._given_up:
            raise self._given_up
        if not self._connecting or (self._connecting.done() and self._ssh and not self._ssh.connected):
            again = self._ssh if self._greeted else None
            self._connecting = asyncio.create_task(again.connect() if again else self._connect_first())
        try:
            await asyncio.shield(self._connecting)
        except InfrastructureError as error:
            if self._greeted:
                raise DroppedError(str(error)) from None
            self._given_up = error
            self._refused_until = time.monotonic() + (REFUSAL_STANDS if error.permanent else 0.5)
            raise

    async def _connect_first(self) -> None:
        """A wrong setting must be told soon, so only a short blip is waited out here."""
        give_up = time.monotonic() + min(FIRST_GRACE, RECONNECT.seconds())
        while True:
            try:
                return await self._greet()
            except DroppedError as error:
                failure = InfrastructureError(f"{self.name} dropped the connection ({error}).", Cause.NETWORK)
            except InfrastructureError as error:
                failure = error
            if failure.cause is not Cause.NETWORK or WRONG_ADDRESS.search(str(failure)) or time.monotonic() > give_up:
                failure.permanent = not (failure.cause is Cause.NETWORK and HUNG_UP.search(str(failure)))
                raise failure
            await asyncio.sleep(1)

    async def _greet(self) -> None:
        if self._ssh:
            await self._ssh.connect()
        # Many sites put Slurm on PATH only for login shells, which are slower to start.
        for bash in ("bash -s", "bash -l -s") if self._ssh else ("bash -s",):
            self._bash = bash
            code, _ = await self._exchange(b"command -v sbatch\n", io.BytesIO(), io.BytesIO(), ANSWER_TIMEOUT)
            if code == 0:
                self._greeted = True
                return
        remedy = "`host` must be a Slurm login node" if self._ssh else "set the target's `host` to a Slurm login node"
        raise InfrastructureError(f"`sbatch` was not found on {self.name}; {remedy}.")

    async def _exchange(
        self, text: bytes, send: IO[bytes], receive: IO[bytes], timeout: float | None
    ) -> tuple[int, str]:
        argv = self._ssh.command(self._bash) if self._ssh else self._bash.split()
        process = await tools.spawn(argv, stdin=asyncio.subprocess.PIPE)
        assert process.stderr is not None
        try:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as group:
                group.create_task(_feed(process, text, send))
                group.create_task(_drain(process, receive))
                said = group.create_task(process.stderr.read())
                code = await process.wait()
        except BaseException as error:
            await tools.kill(process)
            if isinstance(error, TimeoutError):
                raise DroppedError(f"no answer within {duration_text(timeout or 0)}") from None
            if isinstance(error, ExceptionGroup) and isinstance(cause := error.exceptions[0], OSError):
                raise InfrastructureError(f"A temporary file failed: {cause.strerror}.", Cause.DISK_FULL) from None
            raise
        complaint = said.result().decode(errors="replace")
        if code < 0 or (self._ssh and code == SSH_FAILED):
            raise DroppedError(said_last[-1].strip() if (said_last := SSH_SAYS.findall(complaint)) else "it closed")
        return code, complaint


def _found(path: str, root: Path) -> Path:
    """A run that is picked up on another machine has no suite folder, so the current one stands in."""
    return Path(path).absolute() if Path(path).exists() and not (root / path).exists() else root / path


async def _feed(process: asyncio.subprocess.Process, text: bytes, data: IO[bytes]) -> None:
    assert process.stdin is not None
    data.seek(0)
    with contextlib.suppress(ConnectionError), contextlib.closing(process.stdin):
        process.stdin.write(text)
        while chunk := data.read(CHUNK):
            process.stdin.write(chunk)
            await process.stdin.drain()


async def _drain(process: asyncio.subprocess.Process, into: IO[bytes]) -> None:
    assert process.stdout is not None
    into.seek(0)
    into.truncate()
    noise = b""
    while BEGINS not in noise and (chunk := await process.stdout.read(CHUNK)):
        noise = noise[-len(BEGINS) :] + chunk
    into.write(noise.partition(BEGINS)[2])
    while chunk := await process.stdout.read(CHUNK):
        into.write(chunk)
    into.flush()


def _complaint(said: str, code: int) -> str:
    """A script's own last word, with the line before it, which a tool wrote."""
    *before, last = [line.strip().rstrip(".") for line in said.splitlines() if line.strip()] or [f"exit code {code}"]
    return f"{last} ({before[-1]})" if before else last


def _program(script: str, variables: Variables) -> bytes:
    # Bash reads the whole of the braces before it starts, so half a script never runs, and the rest is its input.
    lines = [
        "{",
        *_assignments(variables),
        f"printf '{BEGINS.decode()}'",
        _source("common"),
        _source(script),
        "exit; }",
    ]
    return os.fsencode("\n".join(lines) + "\n")


def _assignments(variables: Variables) -> Iterable[str]:
    for name, value in variables.items():
        yield f"{name}={shlex.quote(value)}" if isinstance(value, str) else f"{name}=({shlex.join(value)})"


def _source(script: str) -> str:
    return packaged_script(Path(__file__).parent / "remote" / f"{script}.sh")
