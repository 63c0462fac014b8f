"""Read a milabench run folder: one `.data` file of JSON events for each process."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from traingate.model.errors import UsageError
from traingate.model.evidence import NO_STEP, Series

_FIRST_EVENT = re.compile(rb'\s*\{\s*"event"\s*:\s*"config"')
# NAME.COPY.data, where COPY is a number or D and a device; a repeated run has .R0, .R1 ... after COPY.
_FILE_NAME = re.compile(r"(?P<name>.+?)(?:\.D?\d+)?(?:\.(?P<repeat>R\d+))?\.data")


@dataclass
class Process:
    path: Path
    config: dict[str, Any] = field(default_factory=dict)
    gpus: int = 0  # that its machine had, where the file says
    ended: bool = False
    exit_code: int | None = None
    stop_line: int | None = None  # where milabench stopped it for having enough observations
    printed: dict[int, str] = field(default_factory=dict)  # its own output, by the line of the file that holds it
    points: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))  # line, value
    loads: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by device

    @property
    def name(self) -> str:
        parts = _FILE_NAME.fullmatch(self.path.name)
        return str(self.config.get("name") or (parts["name"] if parts else self.path.stem))

    @property
    def repeat(self) -> str | None:
        parts = _FILE_NAME.fullmatch(self.path.name)
        return parts["repeat"] if parts else None

    @property
    def device(self) -> str | None:
        """Its own device, where there was one copy for each."""
        device = self.config.get("device")
        return None if device is None else str(device)

    def series(self, name: str) -> Series:
        points = self.points.get(name, [])
        values = np.array([value for _, value in points], dtype=np.float64)
        lines = np.array([line for line, _ in points], dtype=np.int64)
        return Series(name, values, np.full(len(points), NO_STEP), lines)


@dataclass(frozen=True)
class Bench:
    name: str
    processes: list[Process]
    planned: int

    @property
    def weight(self) -> float:
        weight = next((process.config["weight"] for process in self.processes if "weight" in process.config), 1)
        return float(weight) if isinstance(weight, int | float) and 0 <= weight < math.inf else 1.0

    @property
    def per_device(self) -> bool:
        return any(process.device is not None for process in self.processes)


def is_run(path: Path) -> bool:
    """Whether this is a folder that milabench wrote."""
    return path.is_dir() and any(_begins_with_config(file) for file in _files(path))


def read_run(folder: Path) -> list[Bench]:
    by_name: dict[str, list[Process]] = defaultdict(list)
    processes = [_read_process(file) for file in _files(folder)]
    for process in processes:
        by_name[process.name].append(process)
    # A file doesn't say how many devices were to have a copy, but the run as a whole shows how many there were.
    named = {str(device) for process in processes for device in _listed(process.config.get("devices"))}
    named |= {process.device for process in processes if process.device is not None}
    devices = max([len(named), *(process.gpus for process in processes)])
    return [Bench(name, own, _planned(own, devices)) for name, own in by_name.items()]


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.data") if file.is_file())


def _begins_with_config(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return bool(_FIRST_EVENT.match(stream.read(200).removeprefix(b"\xef\xbb\xbf")))
    except OSError:
        return False


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _planned(processes: list[Process], devices: int) -> int:
    plan = next((plan for process in processes if isinstance(plan := process.config.get("plan"), dict)), {})
    count = devices if str(plan.get("method")).replace("-", "_") == "per_gpu" else plan.get("n")
    repeats = [process.repeat for process in processes]
    return sum(max(repeats.count(repeat), count if isinstance(count, int) else 1) for repeat in set(repeats))


def _read_process(path: Path) -> Process:
    process = Process(path)
    for number, event, data in _events(path):
        if event == "stop":
            process.stop_line = process.stop_line or number
        elif event == "line" and isinstance(data, str):
            process.printed[number] = " ".join(data.splitlines())
        elif isinstance(data, dict):
            _take(process, number, event, data)
    return process


def _events(path: Path) -> Iterator[tuple[int, object, object]]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    entry = json.loads(line)  # the standard parser, since milabench writes NaN
                except (ValueError, RecursionError):
                    continue  # such as the last line of a run that was cut off
                if isinstance(entry, dict):
                    yield number, entry.get("event"), entry.get("data")
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None


def _take(process: Process, line: int, event: object, data: dict[str, Any]) -> None:
    if event == "config":
        process.config = data
    elif event == "meta" and isinstance(found := data.get("accelerators"), dict):
        process.gpus = len(found["gpus"]) if isinstance(found.get("gpus"), dict) else 0
    elif event == "end":
        process.ended = True
        process.exit_code = data["return_code"] if isinstance(data.get("return_code"), int) else None
    elif event == "data":
        if "loss" in data and (loss := _number(data["loss"])) is not None:
            process.points["loss"].append((line, loss))
        if data.get("task") == "train" and (rate := _number(data.get("rate"))) is not None:
            process.points["throughput"].append((line, rate))
        if isinstance(data.get("gpudata"), dict):
            _take_sample(process, line, data["gpudata"])


def _take_sample(process: Process, line: int, devices: dict[str, Any]) -> None:
    for device, sample in devices.items():
        if process.device not in (None, device) or not isinstance(sample, dict):
            continue
        if (load := _number(sample.get("load"))) is not None and math.isfinite(load):
            process.loads[device].append(load)
            process.points["device_load"].append((line, load))
        if (used := _number(next(iter(_listed(sample.get("memory"))), None))) is not None:
            process.points["device_memory"].append((line, used))


def _number(value: object) -> float | None:
    try:
        return float(value) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None
