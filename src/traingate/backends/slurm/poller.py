"""One poll for all jobs: their logs often, and the scheduler seldom."""

import asyncio
import contextlib
import io
import time
from collections import defaultdict
from dataclasses import dataclass

from traingate.backends.slurm.login import Login
from traingate.backends.slurm.story import Row, Sight, Story

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 1.5
BUDGET = 8 << 20  # bytes of log in one poll


@dataclass(frozen=True)
class Look:
    name: str
    story: Story
    answer: asyncio.Future[Sight]


class Cadence:
    """When to ask the scheduler. That depends on the time that has passed, never on the number of jobs."""

    FIRST, LONGEST = 1.0, 20.0
    FOR_THE_LAST = 0.4  # when all jobs have ended but for Slurm's word
    FOR_SOME = 3.0  # while others run on, so that one question settles many ends

    def __init__(self) -> None:
        self._asked = self._stirred = self._last_end = float("-inf")
        self._ending = 0

    def stir(self, now: float) -> None:
        self._stirred = now

    def due(self, now: float, jobs: int, ending: int) -> bool:
        if ending > self._ending:
            self._last_end = now
        self._ending = ending
        # Each wait is half the time since its cause, which backs off by a factor of two.
        wait = min(max(self.FIRST, (now - self._stirred) / 2), self.LONGEST)
        if ending:
            least = self.FOR_THE_LAST if ending == jobs else self.FOR_SOME
            wait = min(wait, max(least, (now - self._last_end) / 2))
        return now - self._asked >= wait

    def asked(self, now: float) -> None:
        """Called when the answer is in, so that a slow controller is not asked back to back."""
        self._asked = now


class Poller:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._looks: dict[str, Look] = {}
        self._cadence = Cadence()
        self._pause = FIRST_PAUSE
        self._hurry = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def look(self, launch_id: str, name: str, story: Story) -> asyncio.Future[Sight]:
        """What the next poll sees of a job. A job that nobody looks at is not read, so a slow reader holds it back."""
        answer: asyncio.Future[Sight] = asyncio.get_running_loop().create_future()
        self._looks[launch_id] = Look(name, story, answer)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll_on())
        return answer

    def stir(self) -> None:
        """A job is new, or was told to stop."""
        self._cadence.stir(time.monotonic())
        self._pause = FIRST_PAUSE
        self._hurry.set()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _poll_on(self) -> None:
        while True:
            await asyncio.sleep(0.02)  # for all followers to take the last answer and ask again
            looks = {key: look for key, look in self._looks.items() if not look.answer.done()}
            self._looks = {}
            if not looks:
                return
            self._hurry.clear()
            try:
                sights = await self._poll(looks)
            except Exception as error:  # noqa: BLE001 - each follower raises it
                for look in looks.values():
                    if not look.answer.done():
                        look.answer.set_exception(error)
                continue
            for key, look in looks.items():
                if not look.answer.done():
                    look.answer.set_result(sights[key])
            if not any(sight.more for sight in sights.values()):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._hurry.wait(), self._pause)
                self._pause = min(self._pause * 1.3, LONGEST_PAUSE)

    async def _poll(self, looks: dict[str, Look]) -> dict[str, Sight]:
        ending = sum(look.story.ending for look in looks.values())
        ask = self._cadence.due(time.monotonic(), len(looks), ending)
        offsets = {f"job-{key}/{file}": at for key, look in looks.items() for file, at in look.story.offsets.items()}
        answer = await self._login.run(
            "poll",
            asked=[f"{key}/{look.name}" for key, look in looks.items()] if ask else [],
            files=list(offsets),
            offsets=[str(offset) for offset in offsets.values()],
            budget=str(BUDGET),
        )
        if ask:
            self._cadence.asked(time.monotonic())
        sights = read_poll(answer, {key: look.name for key, look in looks.items()})
        if any(b" ended " in sight.files.get("slurm.log", b"") for sight in sights.values()):
            self._pause = FIRST_PAUSE
        return sights


def read_poll(answer: bytes, names: dict[str, str]) -> dict[str, Sight]:
    """Read what remote/poll.sh printed. `names` maps each launch to its name in Slurm."""
    stream = io.BytesIO(answer)
    rows: dict[str, Row] = {}
    files: dict[str, dict[str, bytes]] = defaultdict(dict)
    unread: set[str] = set()
    now, answered, whole = 0.0, False, False
    while line := stream.readline().decode(errors="replace"):
        kind, _, rest = line.rstrip("\n").partition(" ")
        if kind == "row" and rest.count("|") >= 2:
            name, state, reason = rest.split("|", 2)
            rows[name] = Row(state.partition(" ")[0], reason)  # `CANCELLED by 4242`
        elif kind == "file":
            path, length, size_left = rest.split()
            key, _, file = path.removeprefix("job-").partition("/")
            files[key][file] = stream.read(int(length))
            unread.update([key] if int(size_left) else [])
            if stream.readline() != b"end\n":
                break
        elif kind == "now":
            now, whole = float(rest), True
        answered = answered or kind == "answered"
    if not whole:  # a file went away while it was read
        return {key: Sight(now, more=True) for key in names}
    missing = Row(None) if answered else None
    return {key: Sight(now, files[key], rows.get(name, missing), key in unread) for key, name in names.items()}
