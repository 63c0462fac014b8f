"""One shared SSH connection, made by the user's own `ssh` with their configuration."""

import asyncio
import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from traingate.backends import tools
from traingate.model.causes import Cause
from traingate.model.errors import InfrastructureError

CONNECT_TIMEOUT = 19.0
# BatchMode turns each question into a refusal, that about an unknown host key included.
OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=16",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "LogLevel=ERROR",
)
READY = "traingate-connected"

# What ssh says, and what that means. The first match counts.
REFUSALS = (
    (
        "Host key verification failed",
        Cause.AUTH,
        "The host key of {host} is unknown or has changed; check it, then add it to known_hosts.",
    ),
    (
        "Permission denied \\(|Too many authentication failures",
        Cause.AUTH,
        "{host} refused the SSH key ({said}); check the user name, and the key in your agent or ssh config.",
    ),
    (
        "config file|[Bb]ad configuration|Bad owner",
        None,
        "ssh can't use its configuration ({said}); mend it, or the target's `ssh_config`.",
    ),
    ("", Cause.NETWORK, "{host} could not be reached over SSH ({said}); check the target's `host` and the network."),
)


def refusal(host: str, stderr: str) -> InfrastructureError:
    lines = [line.strip().rstrip(".") for line in stderr.splitlines() if line.strip()] or ["no answer"]
    pattern, cause, message = next(entry for entry in REFUSALS if re.search(entry[0], stderr))
    said = next((line for line in lines if re.search(pattern, line)), lines[0])
    return InfrastructureError(message.format(host=host, said=said), cause)


class Ssh:
    def __init__(self, host: str, config: Path | None) -> None:
        self.host = host
        self._base = ["ssh", *(["-F", str(config)] if config else []), "-T", *(f"-o{option}" for option in OPTIONS)]
        self._master: asyncio.subprocess.Process | None = None
        self._complaints: asyncio.Task[bytes] | None = None
        self._folder: str | None = None
        self._borrowed = False

    @property
    def connected(self) -> bool:
        return self._borrowed or (self._master is not None and self._master.returncode is None)

    def command(self, remote: str) -> list[str]:
        shared = [] if self._borrowed else [f"-oControlPath={self._folder}/socket"]
        return [*self._base, "-oControlMaster=no", *shared, "--", self.host, remote]

    async def connect(self) -> None:
        await self.close()
        # Where a login needs a second factor, the connection that the user already holds is the only way in.
        check = await tools.call([*self._base, "-Ocheck", "--", self.host], timeout=CONNECT_TIMEOUT)
        self._borrowed = check.code == 0
        if not self._borrowed:
            await self._start_master()

    async def _start_master(self) -> None:
        # A socket's path holds about 100 bytes, and ssh gives `%` and spaces a meaning.
        fits = re.fullmatch(r"[\w/.-]{1,50}", tempfile.gettempdir())
        self._folder = tempfile.mkdtemp(prefix="traingate-ssh-", dir=None if fits else "/tmp")
        options = ["-oControlMaster=yes", "-oControlPersist=no", f"-oControlPath={self._folder}/socket"]
        # `cat` ends with its input, so the connection goes with this process even after SIGKILL.
        argv = [*self._base, *options, "--", self.host, f"echo {READY}; exec cat"]
        master = self._master = await tools.spawn(argv, stdin=asyncio.subprocess.PIPE)
        assert master.stdout is not None
        assert master.stderr is not None
        complaints = self._complaints = asyncio.create_task(master.stderr.read())
        said = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_TIMEOUT):
                with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                    await master.stdout.readuntil(READY.encode())
                    return
                said = await complaints
        await self.close()
        raise refusal(self.host, os.fsdecode(said))

    async def close(self) -> None:
        master, complaints, folder = self._master, self._complaints, self._folder
        self._master, self._complaints, self._borrowed = None, None, False
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        if master and complaints:
            complaints.cancel()
            await asyncio.wait([complaints])
            await tools.kill(master)
