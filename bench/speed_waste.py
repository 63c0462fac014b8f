"""The accelerator-seconds that a job burns when it goes wrong at 10% of its length, beside judging it at its end.

The job is a stand-in on 8 virtual devices, which sleeps through its steps. Its devices count as held from its launch
until it is gone. Judged at the end, a NaN job runs to its last step, and a hung one until its time limit.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import TRAINGATE

DEVICES, STEPS, STEP_S = 8, 200, 0.25
LENGTH_S = STEPS * STEP_S
TIME_LIMIT_S, STALL_LIMIT_S = 1.2 * LENGTH_S, 10 * STEP_S

TRAINER = f"""
import sys, time
for step in range(1, {STEPS} + 1):
    broken = step >= {STEPS // 10}
    time.sleep(3600 if broken and sys.argv[1] == "hang" else {STEP_S})
    print(f"step {{step}} loss {{'nan' if broken else 2 / step}}", flush=True)
"""
CAUSES = {"nan": "nan_loss", "hang": "stall"}


def held_when_watched(folder: Path, fault: str) -> float:
    test = {"run": [sys.executable, "train.py", fault], "devices": DEVICES}
    test |= {"timeout": TIME_LIMIT_S, "stall_timeout": STALL_LIMIT_S}
    (folder / "traingate.yaml").write_text(json.dumps({"tests": {fault: test}}))
    done = subprocess.run([TRAINGATE, "run", "--arch", "cpu", "--json"], cwd=folder, capture_output=True, text=True)
    (result,) = json.loads(done.stdout)["tests"]
    if (result["diagnosis"] or {}).get("cause") != CAUSES[fault]:
        sys.exit(f"the {fault} job was misjudged: {result['reason']}")
    return float(result["ran_s"])


def held_when_judged_at_the_end(folder: Path, fault: str) -> float:
    began = time.monotonic()
    command = ["timeout", str(TIME_LIMIT_S), sys.executable, "train.py", fault]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    print(f"{STEPS} steps of {STEP_S} s; timeout {TIME_LIMIT_S:g} s, stall_timeout {STALL_LIMIT_S:g} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(TRAINER)
        for fault in CAUSES:
            ours, theirs = (DEVICES * held(folder, fault) for held in (held_when_watched, held_when_judged_at_the_end))
            print(f"{fault} at 10%, watched / judged at the end:", end=" ")
            print(f"{ours:.0f} / {theirs:.0f} accelerator-seconds = {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
