"""`run --against` on a busy machine: how often it catches a real 25% slowdown, and flags identical code."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from measure import TRAINGATE

from tests.support.repository import commit

# Real arithmetic, timed by the clock. The slower version does a quarter more of it, to the same result.
TRAINER = """
import time
xs = [index / 500 for index in range(500)]
weight = 0.0
for step in range(1, 31):
    began = time.perf_counter()
    for _ in range({passes}):
        gradient = sum((weight * x - 3 * x) * x for x in xs) / len(xs)
    weight -= 0.2 * gradient
    print(f"step {{step}} | loss {{(weight - 3) ** 2:.6f}} | step_time {{time.perf_counter() - began:.6f}}")
"""
PASSES = 160


def disturb(seed: int) -> None:
    """Work in bursts of random length, as other people's jobs do."""
    chance = random.Random(seed)
    while True:
        until = time.monotonic() + chance.expovariate(1)
        while time.monotonic() < until:
            bytes(bytearray(2**22))
        time.sleep(chance.expovariate(2))


@contextmanager
def busy_machine() -> Iterator[None]:
    cores = len(os.sched_getaffinity(0))
    others = [multiprocessing.Process(target=disturb, args=(seed,), daemon=True) for seed in range(cores)]
    for process in others:
        process.start()
    try:
        yield
    finally:
        for process in others:
            process.terminate()


def exit_codes(root: Path, passes: int, trials: int) -> list[int]:
    (root / "train.py").write_text(TRAINER.format(passes=passes))
    codes = []
    for _ in range(trials):
        done = subprocess.run([TRAINGATE, "run", "--against", "main", "--json"], cwd=root, capture_output=True)
        if done.returncode not in (0, 1, 3):
            sys.exit(f"traingate exited with {done.returncode}:\n{done.stderr.decode()[-3000:]}")
        print(" ", json.loads(done.stdout)["tests"][0]["reason"].partition("step_time")[2], flush=True)
        codes.append(done.returncode)
    return codes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--already-busy", action="store_true", help="start no other work on this machine")
    already_busy = parser.parse_args().already_busy
    with tempfile.TemporaryDirectory() as scratch, nullcontext() if already_busy else busy_machine():
        root = Path(scratch)
        suite = {"tests": {"train": {"run": [sys.executable, "-S", "train.py"]}}}
        commit(root, {"traingate.yaml": json.dumps(suite), "train.py": TRAINER.format(passes=PASSES)})
        caught = exit_codes(root, PASSES * 5 // 4, 10).count(1)
        print(f"a 25% slowdown was caught in {caught} of 10 trials (target 9: {'met' if caught >= 9 else 'MISSED'})")
        alarms = 20 - exit_codes(root, PASSES, 20).count(0)  # no verdict is red too
        print(f"identical code was flagged in {alarms} of 20 trials (target 1: {'met' if alarms <= 1 else 'MISSED'})")
    return 0 if caught >= 9 and alarms <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
