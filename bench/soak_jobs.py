"""The soak's jobs, the verdict that each must get, and what may be wrong with the one that it got."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Finding = tuple[Literal["wrong verdicts", "lost results"], str]

BACKENDS = {"local": ["local"], "container": ["docker", "podman"], "slurm": ["slurm"], "kubernetes": ["kubernetes"]}
OUTLIVING = ("slurm", "kubernetes")
STEPS = 12

_TRAINS = f"train 1 {STEPS}; save"
_HANGS = "sleep 900"
_TRACEBACK = r"printf 'Traceback (most recent call last):\n  File \"train.py\", line 9\nKeyError: 7\n'; exit 1"
# The loss holds the job's number, so that one job's log can't pass for another's.
_FUNCTIONS = """
train() { for ((step = $1; step <= $2; step++)); do echo "step $step loss $((20 - step)).$NUMBER"; sleep $PACE; done; }
save() { echo "$NUMBER" > "$TRAINGATE_OUTPUT/model"; }
"""


@dataclass(frozen=True)
class Kind:
    weight: int
    script: str
    status: str
    why: str | None  # the cause, or the check that doesn't hold
    losses: int
    keys: Mapping[str, object] = field(default_factory=dict)


KINDS = {
    "healthy": Kind(7, _TRAINS, "passed", None, STEPS),
    "ranks": Kind(2, _TRAINS, "passed", None, STEPS, {"processes": 2}),
    "nan-last": Kind(1, f"save; train 1 {STEPS - 1}; echo step {STEPS} loss nan", "failed", "nan_loss", STEPS),
    "nan-hangs": Kind(1, f"save; train 1 5; echo step 6 loss nan; {_HANGS}", "failed", "nan_loss", 6),
    "crashes": Kind(1, f"{_TRAINS}; {_TRACEBACK}", "failed", "code", STEPS),
    "stalls": Kind(1, f"save; train 1 1; {_HANGS}", "failed", "stall", 1, {"stall_timeout": "3s"}),
    "short": Kind(1, "train 1 8; save", "failed", "steps", 8),
    "no-model": Kind(1, f"train 1 {STEPS}", "failed", "files", STEPS),
    "silent": Kind(1, "sleep 1; save", "error", "steps", 0),
}


@dataclass(frozen=True)
class SoakJob:
    number: int
    kind: str
    target: str
    pace_s: float

    @property
    def name(self) -> str:
        return f"j{self.number}-{self.kind}"

    def as_test(self) -> dict[str, object]:
        kind = KINDS[self.kind]
        spread = {"nodes": 2, "processes": 1} if self.kind == "ranks" and self.target in OUTLIVING else {}
        return {
            "target": self.target,
            "run": _FUNCTIONS + kind.script,
            "env": {"NUMBER": str(self.number), "PACE": str(self.pace_s)},
            "retries": 5,
            "checks": {"steps": STEPS, "files": ["model"]},
            **kind.keys,
            **spread,
        }

    def fault_in(self, test: Mapping[str, Any], folder: Path) -> Finding | None:
        """What is wrong with this job's entry in the `result.json` of the run in `folder`."""
        kind = KINDS[self.kind]
        reasons = {check["name"] for check in test["checks"] if check["status"] in ("failed", "missing")}
        reasons.add(test["diagnosis"] and test["diagnosis"]["cause"])
        if test["status"] != kind.status or kind.why not in reasons:
            # An `error` blames nobody, but the verdict that was there to be had is gone.
            what: Any = "wrong verdicts" if test["status"] in ("passed", "failed") else "lost results"
            return what, f"{test['status']} ({test['reason']}), but it should be {kind.status} ({kind.why})"
        log = folder / test["log"]
        lines = [line for line in log.read_text().splitlines() if " loss " in line] if log.exists() else []
        own = [line for line in lines if line.endswith((f".{self.number}", "nan"))]
        if not len(lines) == len(own) == kind.losses * (2 if self.kind == "ranks" else 1):
            return "lost results", f"its log has {len(lines)} losses, {len(own)} of them its own"
        model = folder / test["output"] / "model"
        if "save" in kind.script and not (model.exists() and model.read_text().strip() == str(self.number)):
            return "lost results", "its output did not come back"
        return None


def draw_jobs(count: int, dice: random.Random) -> list[SoakJob]:
    """Each backend gets a quarter of them."""
    kinds = dice.choices(list(KINDS), [kind.weight for kind in KINDS.values()], k=count)
    targets = [dice.choice(list(BACKENDS.values())[number % len(BACKENDS)]) for number in range(count)]
    return [SoakJob(n, kinds[n], targets[n], dice.choice([0.05, 0.2, 0.4])) for n in range(count)]
