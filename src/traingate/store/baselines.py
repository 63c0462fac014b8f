"""Baseline files: where they live, and how they are read and written."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from traingate.model.baseline import BASELINE_VERSION, LARGEST_VALUE, Baseline, References, hardware_name
from traingate.model.checks import BaselineCheck
from traingate.model.curves import Curves
from traingate.model.errors import UsageError
from traingate.model.hardware import Provenance
from traingate.model.job import Job
from traingate.store.golden import golden_baseline
from traingate.store.runs import write_atomically, writing

FOLDER = "baselines"
LARGEST_FILE = 32 * 2**20
_LONGEST_STEM = 150  # bytes; file systems allow a name 255
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?:\s|$)", re.MULTILINE)
_REMEDY = "Restore it from git, or delete it and record it again."


def references_for(
    job: Job,
    root: Path,
    provenance: Provenance | None,
    twin: Curves | None = None,
    twin_run: tuple[Job, Provenance | None] | None = None,
) -> References:
    """Load what the job's checks compare it with. `twin_run` says whose band `same_loss_as` may borrow."""
    baseline = twin_baseline = None
    shown = ""
    if job.checks.baseline is not False:
        path = baseline_path(job, root, provenance)
        baseline, shown = read_baseline(path), shown_path(path, root)
    if job.checks.same_loss_as is not None and twin_run is not None:
        twin_baseline = read_baseline(baseline_path(twin_run[0], root, twin_run[1]))
    return References(baseline, shown, twin, twin_baseline, provenance)


def baseline_path(job: Job, root: Path, provenance: Provenance | None) -> Path:
    """The file that the test names, else the one for this test and this hardware."""
    if named := _named_file(job):
        return root / named
    hardware = re.sub(r"[^a-z0-9]+", "-", hardware_name(provenance or Provenance(arch=job.arch)).lower())
    return root / FOLDER / f"{_stem(job.name)}.{hardware.strip('-')[:80]}.json"


def files_of(job: Job, root: Path) -> list[Path]:
    """The test's baselines that exist, for any hardware."""
    if named := _named_file(job):
        return [root / named] if (root / named).exists() else []
    pattern = re.compile(rf"{re.escape(_stem(job.name))}\.[a-z0-9-]+\.json")
    return sorted(path for path in (root / FOLDER).glob("*.json") if pattern.fullmatch(path.name))


def shown_path(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def read_baseline(path: Path) -> Baseline | None:
    """traingate's own file, or another project's. None where there is no such file."""
    document = _read_document(path)
    return None if document is None else _interpret(document, path)


def read_own_baseline(path: Path) -> Baseline | None:
    """The baseline that a recording would replace. Whatever must not be replaced raises."""
    document = _read_document(path)
    if document is None:
        return None
    baseline = _interpret(document, path)
    if "version" not in document:
        raise UsageError(f"{path} is another project's reference file, which is never overwritten. Name a new file.")
    return baseline


def write_baseline(baseline: Baseline, path: Path) -> Baseline:
    """Replace the recording in the file, and keep all that was set by hand. Returns what the file now holds."""
    read_own_baseline(path)
    by_hand = {
        key: value
        for key, value in (_read_document(path) or {}).items()
        if key == "within" or key not in Baseline.__struct_fields__
    }
    document = {"version": baseline.version} | by_hand | msgspec.to_builtins(baseline, str_keys=True)
    written = _interpret(document, path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path.resolve(), f"{_layout(document)}\n".encode(errors="backslashreplace"))
    return written


def _named_file(job: Job) -> str | None:
    check = job.checks.baseline
    return check.file if isinstance(check, BaselineCheck) else check if isinstance(check, str) else None


def _stem(name: str) -> str:
    """A file name that no other test's name gives."""
    stem = re.sub(r"^\.|[^\w=,./-]", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
    encoded = stem.replace("/", "+").encode()
    if len(encoded) > _LONGEST_STEM:
        encoded = encoded[: _LONGEST_STEM - 17] + b"~" + hashlib.sha256(encoded).hexdigest()[:16].encode()
    return encoded.decode(errors="ignore")


def _layout(value: Any, indent: str = "") -> str:
    """JSON with one key, and so one step, a line."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    rows = (f"{inner}{json.dumps(key, ensure_ascii=False)}: {_layout(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def _read_document(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"The baseline {path} can't be read: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise UsageError(f"{path} is no baseline: it is larger than {LARGEST_FILE >> 20} MiB.")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if marker := _CONFLICT.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise UsageError(f"{path}:{line}: the baseline is half-merged: it holds a merge conflict marker. {_REMEDY}")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: the baseline is damaged: {error.msg}. {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    if not isinstance(document, dict):
        raise _damaged(path, "it is not a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key {key!r} is there twice, as after a merge that kept both sides")
        document[key] = value
    return document


def _interpret(document: dict[str, Any], path: Path) -> Baseline:
    version = document.get("version")
    if isinstance(version, int) and version > BASELINE_VERSION:
        raise UsageError(
            f"{path} is a baseline of version {version}, newer than this traingate reads "
            f"({BASELINE_VERSION}). Upgrade traingate."
        )
    try:
        baseline = golden_baseline(document) if version is None else _own(document)
        if baseline is None:
            raise ValueError("it has no `version`, and is neither Megatron's golden values nor JAX-Toolbox's")
        _validate(baseline)
    except (ValueError, TypeError, OverflowError, msgspec.ValidationError) as error:
        raise _damaged(path, error) from None
    return baseline


def _own(document: dict[str, Any]) -> Baseline:
    within = document.get("within")
    if isinstance(within, str) and within.endswith("%"):
        document = document | {"within": float(within[:-1]) / 100}
    baseline = msgspec.convert(document, Baseline, str_keys=True)
    if baseline.version != BASELINE_VERSION:
        raise ValueError(f"there is no version {baseline.version}")
    return baseline


def _validate(baseline: Baseline) -> None:
    """Refuse what would otherwise make a check hold for ever."""
    runs = baseline.runs
    if not baseline.curves and not baseline.speed:
        raise ValueError("it holds neither curves nor timings")
    per_run: dict[str, tuple[tuple[float, ...], ...]] = {"last_steps": (baseline.last_steps,)}
    per_run |= {f"speed.{name}": (speed.whole, speed.late) for name, speed in baseline.speed.items()}
    if baseline.peak_memory_mib:
        per_run["peak_memory_mib"] = (baseline.peak_memory_mib,)
    for name, lists in per_run.items():
        if any(len(values) != runs for values in lists):
            raise ValueError(f"{name} doesn't hold one value for each of its {runs} runs")
    numbers = [baseline.within or 0.0, *(value for lists in per_run.values() for values in lists for value in values)]
    numbers += [value for speed in baseline.speed.values() for value in (speed.drift, speed.jitter)]
    for name, curve in baseline.curves.items():
        for step, values in curve.values.items():
            if len(values) not in (1, runs) or not 0 <= step < 2**62:
                raise ValueError(f"{name} has {len(values)} values at step {step}, for {runs} runs")
            numbers += values
    if not all(abs(number) <= LARGEST_VALUE for number in numbers):
        raise ValueError("it holds a number that is not finite, or is too large to work with")


def _damaged(path: Path, why: object) -> UsageError:
    return UsageError(f"{path}: the baseline is damaged: {why}. {_REMEDY}")
