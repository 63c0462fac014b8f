"""What `summary` says, as types. They are also its JSON."""

from msgspec import Struct


class Throughput(Struct, frozen=True):
    """One process's rate. All None where none was reported."""

    mean: float | None = None
    median: float | None = None
    std: float | None = None


class Benchmark(Struct, frozen=True, kw_only=True):
    name: str
    processes: int
    failures: int
    score: float | None  # None for a test that passed and has no rate: it is not a benchmark
    weight: float
    throughput: Throughput
    peak_memory_mib: float | None


class Summary(Struct, frozen=True):
    score: float | None  # None where no test has both a score and a weight
    tests: tuple[Benchmark, ...]
