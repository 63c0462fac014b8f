"""Throughput and score for each test of some runs, and for the suite."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from traingate.analysis.milabench_files import Bench, is_run, read_run
from traingate.analysis.rates import geometric_mean, pooled, statistics
from traingate.model.evidence import Floats
from traingate.model.job import Job
from traingate.model.result import TestResult
from traingate.model.score import Benchmark, Summary, Throughput
from traingate.model.verdict import CopyResult, Status
from traingate.store.journal import Journal
from traingate.store.runs import RunFolder


@dataclass
class _Rates:
    """Samples where they were kept; of a copy, a result has only the statistics."""

    samples: list[Floats] = field(default_factory=list)
    copies: list[Throughput] = field(default_factory=list)

    def throughput(self) -> Throughput:
        return pooled([statistics(np.concatenate([np.empty(0), *self.samples])), *self.copies])


@dataclass
class _Tally:
    """One test, over all its repeats and runs."""

    weight: float = 1.0
    processes: int = 0
    failures: int = 0
    rates: _Rates = field(default_factory=_Rates)
    by_device: dict[str, _Rates] = field(default_factory=lambda: defaultdict(_Rates))
    memory: list[float] = field(default_factory=list)

    def benchmark(self, name: str) -> Benchmark:
        throughput = self.rates.throughput()
        rate = sum(own.throughput().mean or 0.0 for own in self.by_device.values()) or throughput.mean
        score = None if rate is None and not self.failures else (rate or 0.0) * (1 - self.failures / self.processes)
        return Benchmark(
            name=name,
            processes=self.processes,
            failures=self.failures,
            score=score,
            weight=self.weight,
            throughput=throughput,
            peak_memory_mib=max(self.memory, default=None),
        )


def summarize(root: Path, runs: Sequence[str] = ()) -> Summary:
    """Each of `runs` is an id, a run folder or a milabench run folder. The default is the latest."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    seen: set[str] = set()
    for run in dict.fromkeys(runs) or (None,):
        if run and is_run(Path(run)):
            for bench in read_run(Path(run)):
                _add_milabench(tallies[bench.name], bench)
            continue
        folder = RunFolder.find(root, run)
        if folder.id in seen:
            continue
        seen.add(folder.id)
        for test in _tests_of(folder):
            _add_test(tallies[test.name], test, folder)
    tests = tuple(tally.benchmark(name) for name, tally in tallies.items())
    return Summary(geometric_mean([(test.score, test.weight) for test in tests if test.score is not None]), tests)


def _tests_of(folder: RunFolder) -> Iterator[TestResult]:
    """Those that ran or should have. If the run was cut off, only its journal knows which had finished."""
    journal = Journal(folder)
    jobs = {job.name: job for job in journal.schedule().jobs} if journal.has_schedule() else {}
    for test in folder.read_result().tests:
        if test.status is Status.RUNNING:
            test = journal.result(test.label) or test
        if test.status is not Status.PASSED and not test.copies and (job := jobs.get(test.name)):
            count = job.devices if job.copies == "per_device" else job.copies
            planned = count * job.nodes if isinstance(count, int) else 0
            test = replace(test, weight=job.weight, copies=(CopyResult(False),) * planned)
        if test.status is not Status.SKIPPED or test.name in jobs:  # as for a `needs` that failed
            yield test


def _add_test(tally: _Tally, test: TestResult, folder: RunFolder) -> None:
    tally.weight = test.weight
    processes = len(test.copies) or 1
    tally.processes += processes
    # Where no copy is to blame for a test that didn't pass, they all are.
    if test.status is not Status.PASSED:
        tally.failures += sum(not copy.succeeded for copy in test.copies) or processes
    if (memory := test.metrics.get("device_memory")) and memory.peak is not None:
        tally.memory.append(memory.peak)
    for device, copy in enumerate(test.copies):
        rates = Throughput(copy.mean, copy.median, copy.std)
        tally.rates.copies.append(rates)
        if test.per_device:
            tally.by_device[str(device)].copies.append(rates)
    if not test.copies and (logged := test.metrics.get("throughput")):
        if curve := folder.load_curves(test).series.get("throughput"):
            tally.rates.samples.append(curve.values[test.warmup :] if len(curve) > test.warmup else curve.values)
        else:  # only result.json was kept
            median = logged.steady_median or logged.median
            tally.rates.copies.append(Throughput(median, median, 0.0))


def _add_milabench(tally: _Tally, bench: Bench) -> None:
    from traingate.analysis.milabench import judge_process

    job = Job(name=bench.name)
    tally.weight = bench.weight
    tally.processes += bench.planned
    tally.failures += bench.planned - sum(
        judge_process(p, job).verdict.status is Status.PASSED for p in bench.processes
    )
    for process in bench.processes:
        rates = process.series("throughput").values
        tally.rates.samples.append(rates)
        if process.device is not None:
            tally.by_device[process.device].samples.append(rates)
        memory = process.series("device_memory").values
        tally.memory += memory[np.isfinite(memory)].tolist()
