"""`run --against REF`: the same test on another commit and on the working tree, in turns."""

import itertools
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from traingate.judge.regression.paired import FEWEST_PAIRS, NAME, Pair, Standing, pair_of, seed_of, weigh
from traingate.model.curves import Curves
from traingate.model.job import Job
from traingate.model.judged import Judged
from traingate.model.units import counted, duration_text
from traingate.model.verdict import CheckStatus, Finding, Status

MOST_PAIRS = 24
MOST_SECONDS = 1800.0

RunOnce = Callable[[bool, int], Awaitable[Judged]]
_STATUS = {CheckStatus.PASSED: Status.PASSED, CheckStatus.FAILED: Status.FAILED}
# A package that the user installed, editable or not, would be the same code on both sides, and so always agree.
_OWN_CODE_FIRST = """
if [[ -z ${TRAINGATE_PROJECT_SITE-} && (-f pyproject.toml || -f setup.py) ]]; then
  export PYTHONPATH=$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}
fi
"""


def for_either_side(job: Job) -> Job:
    """The job as it runs on the other commit and on the working tree."""
    return replace(without_baseline(job), prelude=job.prelude + _OWN_CODE_FIRST)


def without_baseline(job: Job) -> Job:
    """The job as it runs where stored numbers are not wanted, or are about to be made."""
    return replace(job, checks=replace(job.checks, baseline=False))


async def compare_with_ref(job: Job, ref: str, run_once: RunOnce) -> Judged:
    """Run pairs until the answer is clear or the budget is spent. `run_once(on_ref, seed)` runs the test once."""
    began = time.monotonic()
    pairs: list[Pair] = []
    owns: list[Judged] = []
    accelerator_s = 0.0
    for number in itertools.count():
        own, other = await _run_pair(run_once, seed_of(job, number), ref_first=number % 2 == 1)
        if other is None:
            return own
        accelerator_s += own.result.accelerator_s + other.result.accelerator_s
        if own.result.status is not Status.PASSED or other.result.status is not Status.PASSED:
            return _without_a_pair(own, other, ref).having(accelerator_s=accelerator_s)
        owns.append(own)
        pairs.append(pair_of(job, other, own, ref))
        last = len(pairs) >= MOST_PAIRS or (len(pairs) >= FEWEST_PAIRS and time.monotonic() - began > MOST_SECONDS)
        standing = weigh(job, pairs, ref, last=last)
        if standing.clear or last:
            break
    return _decided(owns[standing.pair], standing, len(pairs)).having(accelerator_s=accelerator_s)


async def _run_pair(run_once: RunOnce, seed: int, *, ref_first: bool) -> tuple[Judged, Judged | None]:
    """Each side goes first in turn, so that a machine that warms up or gets busier favours neither."""
    if ref_first:
        other = await run_once(True, seed)
        return await run_once(False, seed), other
    own = await run_once(False, seed)
    return own, await run_once(True, seed) if own.result.status in (Status.PASSED, Status.FAILED) else None


def _without_a_pair(own: Judged, other: Judged, ref: str) -> Judged:
    """One side did not pass its own checks."""
    mine, theirs = own.result, other.result
    if theirs.status is Status.PASSED:
        said = f"it passes on {ref}"
    elif theirs.status is Status.FAILED:
        said = f"it fails on {ref}{' too' if mine.status is Status.FAILED else ''}: {theirs.reason}"
    else:
        said = f"it has no verdict on {ref}: {theirs.reason}"
    if mine.status is not Status.PASSED:
        finding = Finding(NAME, CheckStatus.SKIPPED, said)
        return own.having(checks=(*mine.checks, finding), reason=f"{mine.reason}; {said}")
    finding = Finding.missing(NAME, f"the test passes here, but there is nothing to compare it with, since {said}")
    status = Status.CANCELLED if theirs.status is Status.CANCELLED else Status.ERROR
    return own.having(checks=(*mine.checks, finding), status=status, reason=finding.message)


def _decided(own: Judged, standing: Standing, pairs: int) -> Judged:
    if standing.clear:
        ending = f"clear after {counted(pairs, 'pair')} of runs"
    else:
        budget = f"{MOST_PAIRS} pairs or {duration_text(MOST_SECONDS)}"
        ending = f"not clear after {pairs} pairs of runs, when the budget ({budget}) was spent"
    finding = replace(standing.finding, message=f"{standing.finding.message}; {ending}")
    result = replace(
        own.result,
        status=_STATUS.get(finding.status, Status.ERROR),
        reason=finding.message,
        checks=(*own.result.checks, finding),
        line=finding.line,
    )
    return Judged(result, Curves(own.curves.series, own.curves.bands | standing.bands))
