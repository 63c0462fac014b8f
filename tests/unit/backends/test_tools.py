import asyncio

import psutil
import pytest

from traingate.backends.tools import Completed, call
from traingate.model.errors import InfrastructureError


def test_a_call_gives_the_code_and_both_streams():
    script = 'cat; echo "$ADDED" >&2; test -n "$PATH" && exit 3'
    done = asyncio.run(call(["sh", "-c", script], stdin=b"\xff\0in", env={"ADDED": "why"}, timeout=60))
    assert done == Completed(3, b"\xff\0in", "why")


def test_a_missing_tool_is_named():
    with pytest.raises(InfrastructureError, match="`no-such-tool` was not found"):
        asyncio.run(call(["no-such-tool"], timeout=60))


def test_a_timeout_is_an_error_that_can_be_retried():
    with pytest.raises(InfrastructureError, match="`sleep` did not answer within 50ms") as caught:
        asyncio.run(call(["sleep", "600"], timeout=0.05))
    assert not caught.value.permanent


def test_a_cancelled_call_ends_the_tool(tmp_path):
    pid = tmp_path / "pid"

    async def cancel_once_started():
        task = asyncio.create_task(call(["sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(pid)], timeout=600))
        while not (pid.exists() and pid.read_text()):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        while psutil.pid_exists(int(pid.read_text())):
            await asyncio.sleep(0.01)
        return task.cancelled()

    assert asyncio.run(asyncio.wait_for(cancel_once_started(), 120))
