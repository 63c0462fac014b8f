"""What the benchmarks share: the cost of a command, a tuned ReFrame, and how a ratio is reported."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.tools import pip_venv

# An installed package has its bytecode, as ReFrame has; an editable one must be allowed to write it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

TRAINGATE = str(Path(sys.executable).with_name("traingate"))

# No debug log, and polling as fast as it goes: ReFrame at its quickest.
_REFRAME_CONFIG = """
site_configuration = {
    "systems": [{"name": "bench", "hostnames": [".*"], "partitions": [
        {"name": "local", "scheduler": "local", "launcher": "local", "environs": ["builtin"]}]}],
    "logging": [{"level": "info", "handlers": [{"type": "stream", "name": "stdout", "level": "info"}]}],
    "general": [{"poll_rate_max": 1000, "poll_rate_min": 1000, "poll_rate_decay": 0}],
}
"""


@dataclass(frozen=True)
class Cost:
    cpu_s: float  # user and system, with all children that were waited for
    wall_s: float
    peak_mib: float
    out: str


def measure(command: Sequence[str | Path], cwd: Path, env: Mapping[str, str] | None = None) -> Cost:
    """Run a command that must succeed."""
    began = time.monotonic()
    with subprocess.Popen(
        command, cwd=cwd, env=os.environ | dict(env or {}), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        out = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command[0]} exited with {process.returncode}:\n{out[-3000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, time.monotonic() - began, usage.ru_maxrss / 1024, out)


def least_of(turns: int, *contenders: Callable[[], Cost]) -> list[Cost]:
    """Each one's cheapest run. They take turns, so that a busy spell hits all alike."""
    rounds = [[contender() for contender in contenders] for _ in range(turns)]
    return [min(costs, key=lambda cost: cost.cpu_s) for costs in zip(*rounds, strict=True)]


def reframe_program() -> str:
    return str(pip_venv("reframe", "reframe-hpc") / "bin" / "reframe")


def reframe_run(tests: Path) -> list[str]:
    """The command that runs the tests of this file in a tuned ReFrame."""
    config = tests.with_name("reframe_config.py")
    config.write_text(_REFRAME_CONFIG)
    own = ["--prefix", str(tests.parent / "reframe"), "--report-file", str(tests.with_name("reframe.json"))]
    return [reframe_program(), "-C", str(config), "-c", str(tests), *own, "--run"]


def report(what: str, ours: float, theirs: float, limit: float, unit: str = "s") -> bool:
    """Print a ratio beside its target, and say whether it is met."""
    met = ours <= limit * theirs
    print(f"{what}: {ours:.3g} {unit} / {theirs:.3g} {unit} = {ours / theirs:.3g}", end=" ")
    print(f"(target {limit:g}: {'met' if met else 'MISSED'})", flush=True)
    return met
