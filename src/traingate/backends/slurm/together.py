"""Serve requests that come at the same moment with one call."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")

GATHERING = 0.03


class Together(Generic[Request, Answer]):
    """One call runs at a time, and goes on even if those who asked for it are cancelled."""

    def __init__(self, serve: Callable[[list[Request]], Coroutine[Any, Any, Answer]]) -> None:
        self._serve = serve
        self._turn = asyncio.Lock()
        self._next: tuple[list[Request], asyncio.Task[Answer]] | None = None
        self._tasks: set[asyncio.Task[Answer]] = set()

    async def ask(self, request: Request) -> Answer:
        if self._next is None:
            requests: list[Request] = []
            task = asyncio.create_task(self._call(requests))
            self._tasks.add(task)
            task.add_done_callback(self._forget)
            self._next = requests, task
        self._next[0].append(request)
        return await asyncio.shield(self._next[1])

    async def close(self) -> None:
        self._next = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _call(self, requests: list[Request]) -> Answer:
        await asyncio.sleep(GATHERING)
        async with self._turn:
            self._next = None
            return await self._serve(requests)

    def _forget(self, task: asyncio.Task[Answer]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio reports it, where nobody waits any more
