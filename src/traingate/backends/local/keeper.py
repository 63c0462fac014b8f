"""A small program that owns every process of the local jobs, so that none outlives its job or traingate.

traingate starts it once a run, and it forks once a job: a fork costs a twentieth of a new Python. The fork is a
subreaper, so a daemon's orphans become its children and not init's. Its descendants are therefore exactly the job's
processes, and it signals no others. However traingate dies, the job's socket closes, and the fork then stops it.

Standard input is a socket. Each byte on it brings a job's descriptors: its socket, its script, the pipe for its
output and one for each rank. On the job's socket traingate sends a line of JSON and then single bytes, each a signal
for the script; the answer is the exit code, sent once nothing is left. Only the standard library is imported up front.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import sys
import time

MOST_DESCRIPTORS = 250  # one message carries 253
FIRST_PIPE = 20
GRACE_S = 1.5  # the launch script kills its ranks after one second
_PR_SET_CHILD_SUBREAPER = 36


def serve() -> None:
    requests = socket.socket(fileno=0)
    libc = ctypes.CDLL(None)
    while descriptors := socket.recv_fds(requests, 1, MOST_DESCRIPTORS)[1]:
        _reap(os.WNOHANG)
        if os.fork() == 0:
            try:
                if sys.platform == "linux":
                    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
                _keep(*map(_out_of_the_way, descriptors))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    _reap(0)  # so that when this process has ended, every job has


def _reap(flags: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, flags)[0]:
            pass


def _out_of_the_way(descriptor: int) -> int:
    """Renumber it above those that the script gets, and hide it from the script."""
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_PIPE + MOST_DESCRIPTORS)
    os.close(descriptor)
    return moved


def _keep(control: int, script: int, output: int, *ranks: int) -> None:
    request = b""
    while b"\n" not in request:
        if not (more := os.read(control, 1 << 16)):
            return
        request += more
    line, _, early = request.partition(b"\n")
    settings = json.loads(line)

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    places = {0: script, 1: output, 2: output} | dict(enumerate(ranks, FIRST_PIPE))
    try:
        os.chdir(settings["cwd"])
        launcher = os.posix_spawnp(
            "bash",
            ["bash", "/dev/stdin"],
            settings["env"],
            file_actions=[(os.POSIX_SPAWN_DUP2, source, place) for place, source in places.items()],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT),
        )
    except (OSError, ValueError) as error:
        os.write(control, f"can't start bash in {settings['cwd']}: {error}".encode(errors="replace"))
        return
    try:
        code = _wait(launcher, control, woken, early)
    finally:
        _sweep()
    os.write(control, b"%d" % code)


def _wait(launcher: int, control: int, woken: int, signals: bytes) -> int:
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(woken, select.POLLIN)
    deadline = None
    while True:
        for number in signals:
            os.kill(launcher, number)  # its id can't be reused before it is reaped below
            if number == signal.SIGTERM and deadline is None:
                deadline = time.monotonic() + GRACE_S
        signals = b""
        for descriptor, _ in poller.poll(None if deadline is None else 100):
            if descriptor == woken:
                signals += bytes(signal.SIGTERM for number in os.read(woken, 4096) if number != signal.SIGCHLD)
            elif sent := _read_or_nothing(control):
                signals += sent
            else:
                poller.unregister(control)
                signals += bytes([signal.SIGTERM])
        if deadline is not None and time.monotonic() > deadline:
            os.kill(launcher, signal.SIGKILL)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == launcher:
                code = os.waitstatus_to_exitcode(reaped[1])
                return code if code >= 0 else 128 - code


def _read_or_nothing(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 64)
    except OSError:
        return b""


def _sweep() -> None:
    """Kill children until none is left. Theirs become ours as they die, and only we can reap one and free its id."""
    deadline = time.monotonic() + 30  # a process stuck in a driver never goes
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for child in _children():
                with contextlib.suppress(PermissionError):
                    os.kill(child, signal.SIGKILL)
            time.sleep(0.005)


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(child) for child in listing.read().split()]
    except FileNotFoundError:  # not every kernel has that file
        import psutil

        return [child.pid for child in psutil.Process().children()]


if __name__ == "__main__":
    serve()
