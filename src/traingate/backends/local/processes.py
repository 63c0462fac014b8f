"""traingate's end of the line to the keeper: start a script, read its pipes, signal it."""

import asyncio
import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import IO

from traingate.backends.local import keeper
from traingate.model.launch import Ended, Output

MOST_RANK_PIPES = keeper.MOST_DESCRIPTORS - 3
_READ_SIZE = 1 << 18


class _Readable:
    """Which of some descriptors can be read. Each must be dropped before it is closed, since its number is reused."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: set[int] = set()
        self._ready: set[int] = set()
        self._woken = asyncio.Event()

    def watch(self, descriptors: Iterable[int]) -> None:
        for descriptor in descriptors:
            self._loop.add_reader(descriptor, self._wake, descriptor)
            self._watched.add(descriptor)

    def drop(self, descriptor: int | None = None) -> None:
        """Stop watching that one, or all."""
        for each in self._watched.copy() if descriptor is None else self._watched & {descriptor}:
            self._loop.remove_reader(each)
            self._watched.remove(each)

    async def next(self) -> set[int]:
        await self._woken.wait()
        self._woken.clear()
        ready, self._ready = self._ready, set()
        return ready & self._watched

    def _wake(self, descriptor: int) -> None:
        self._ready.add(descriptor)
        self._woken.set()


class KeptScript:
    def __init__(self, keeper: "Keeper", control: socket.socket, pipes: dict[int, int | None]) -> None:
        self._keeper = keeper
        self._control = control
        self._pipes = pipes  # descriptor -> rank
        self._readable = _Readable()

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # it has ended
            self._control.send(bytes([number]))

    async def events(self) -> AsyncIterator[Output | Ended]:
        control = self._control.fileno()
        self._readable.watch([control, *self._pipes])
        try:
            while control not in (ready := await self._readable.next()):
                for pipe in ready:
                    if output := self._read(pipe):
                        yield output
        finally:
            self._readable.drop()
        # The keeper answers when every writer is dead, so what is in the pipes now is all there is.
        for pipe in list(self._pipes):
            while output := self._read(pipe):
                yield output
        yield self._answer()

    def close(self) -> None:
        """Let go. The keeper stops the script if it still runs."""
        self._readable.drop()
        self._control.close()
        while self._pipes:
            os.close(self._pipes.popitem()[0])

    def _read(self, pipe: int) -> Output | None:
        try:
            data = os.read(pipe, _READ_SIZE)
        except BlockingIOError:
            return None
        if data:
            return Output(data, rank=self._pipes[pipe])
        del self._pipes[pipe]
        self._readable.drop(pipe)
        os.close(pipe)
        return None

    def _answer(self) -> Ended:
        try:
            answer = self._control.recv(4096).decode(errors="replace")
        except OSError:
            answer = ""
        self._keeper.is_idle = bool(answer)
        if answer.isdigit():
            return Ended(int(answer))
        return Ended(None, detail=answer or "the process that kept the job was killed, so its end is unknown")


class Keeper:
    """One keeper process. It serves job after job, since starting it costs more than a short job does."""

    def __init__(self) -> None:
        self.is_idle = False
        _allow_many_descriptors()
        self._requests, theirs = socket.socketpair()
        with theirs:
            # A session of its own: a signal to traingate's process group must leave it alive to clean up.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def start(self, script: str, cwd: Path, env: Mapping[str, str], rank_pipes: int = 0) -> KeptScript:
        """Run `script` with bash. Its rank pipes are the descriptors from `keeper.FIRST_PIPE` on."""
        self.is_idle = False
        control, theirs = socket.socketpair()
        pipes: dict[int, int | None] = {}
        kept = KeptScript(self, control, pipes)
        try:
            with contextlib.ExitStack() as sent:
                file = sent.enter_context(_unnamed_file())
                file.write(os.fsencode(script))
                file.seek(0)
                descriptors = [sent.enter_context(theirs).fileno(), file.fileno()]
                for rank in (None, *range(rank_pipes)):
                    reading, writing = os.pipe()
                    sent.callback(os.close, writing)
                    os.set_blocking(reading, False)
                    pipes[reading] = rank
                    descriptors.append(writing)
                socket.send_fds(self._requests, [b"j"], descriptors)
            control.setblocking(False)
            request = json.dumps({"cwd": str(cwd), "env": env}).encode() + b"\n"
            await asyncio.get_running_loop().sock_sendall(control, request)
        except BaseException:
            kept.close()
            raise
        return kept

    def close(self) -> None:
        self._requests.close()
        self._process.wait()


def _unnamed_file() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # in memory, which is quicker
        return open(os.memfd_create("script"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _allow_many_descriptors() -> None:
    """Each running rank takes one, and macOS starts with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4096:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if hard < 0 else min(hard, 4096), hard))
