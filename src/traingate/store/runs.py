"""Run folders: everything that one run printed, wrote and was judged to be."""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from traingate.model.curves import Curves
from traingate.model.errors import InfrastructureError, UsageError, did_you_mean
from traingate.model.result import RESULT_VERSION, Result, TestResult
from traingate.store.curves import read_curves, write_curves

FOLDER_VERSION = 1
LOG_NAME = "log.txt"
OUTPUT_NAME = "output"

_STAMP = "run.json"
_RESULT = "result.json"
_LOCK = ".lock"
_CANCEL = ".cancel"
_JOBS = "jobs"
# All that a run may put at the top of its folder. The rest of an `--out` folder is the user's.
OWN_NAMES = (
    *(_JOBS, "plan.json", _RESULT, "junit.xml", "sitrep.json", "badge.json", "badge.svg", "summary.md", "report.html"),
    *(_CANCEL, _STAMP),
)

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    version: int


class _Stamp(_Versioned):
    id: str


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into an error that names the place."""
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or give --out a folder that you can write."
        raise InfrastructureError(f"can't write {path}: {error.strerror or error}. {remedy}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, and a failed write leaves the old one."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.{secrets.token_hex(4)}")
    with writing(path):
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise


def read_versioned(path: Path, kind: type[T], newest: int) -> T:
    """Read a stored JSON file, telling a newer release's from a damaged one."""
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > newest:
            raise UsageError(f"{path} has version {version}, and this traingate reads up to {newest}. Upgrade it.")
        return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}. Name a whole run folder.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error}). Restore it, or run the tests again.") from error


def encode_result(result: Result) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result), indent=2) + b"\n"


def state_dir(root: Path) -> Path:
    """The checkout's own folder. It tells git to ignore it, so the user's `.gitignore` needs no line."""
    folder = root / ".traingate"
    if not (folder / ".gitignore").exists():
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
    return folder


def new_run_id() -> str:
    """Ids sort by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}"


def runs_of(root: Path, *, listed: bool = True) -> list["RunFolder"]:
    """This checkout's runs, oldest first. One made with `--out` is a link to that folder."""
    runs = []
    for entry in sorted(_runs_dir(root).with_name("runs" if listed else "unlisted").glob("*")):
        with suppress(UsageError):
            run = RunFolder(entry)
            if run.id == entry.name:
                runs.append(run)
    return runs


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._test_dirs: dict[str, Path] = {}
        if (path / _STAMP).exists():
            self.id = read_versioned(path / _STAMP, _Stamp, FOLDER_VERSION).id
        elif (path / _RESULT).exists():
            self.id = self.read_result().id
        else:
            raise UsageError(f"{path} is not a run folder: it has no {_RESULT}.")

    @classmethod
    def create(cls, root: Path, out: Path | None = None, *, listed: bool = True) -> Self:
        """Make a new run's folder. A run that `out` already holds moves to the checkout's runs.

        One that is not `listed` is neither the latest run nor in the history.
        """
        run_id = new_run_id()
        path = out.absolute() if out else state_dir(root) / ("runs" if listed else "unlisted") / run_id
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            if out:
                _make_room(path, root, listed)
        write_atomically(path / _STAMP, msgspec.json.encode(_Stamp(FOLDER_VERSION, run_id)))
        if out and listed:
            # Only so that `logs`, `wait` and `history` find it; a read-only checkout can still run.
            with suppress(OSError, InfrastructureError):
                (state_dir(root) / "runs").mkdir(exist_ok=True)
                (_runs_dir(root) / run_id).symlink_to(path)
        return cls(path)

    @classmethod
    def find(cls, root: Path, run: str | None) -> "RunFolder":
        """The run with this id or folder, or the latest."""
        if run and Path(run).is_dir():
            return cls(Path(run))
        if run and Path(run).name == _RESULT and Path(run).is_file():
            return cls(Path(run).parent)
        runs = {folder.id: folder for folder in runs_of(root)}
        if run in runs:
            return runs[run]
        if run:
            raise UsageError(
                f"{run!r} is neither a run folder nor a run in {_runs_dir(root)}.{did_you_mean(run, runs)}"
            )
        if not runs:
            raise UsageError(f"{_runs_dir(root)} holds no run yet. Start one with `traingate run`, or name a folder.")
        return runs[max(runs)]

    def has_result(self) -> bool:
        return (self.path / _RESULT).exists()

    def read_result(self) -> Result:
        return read_versioned(self.path / _RESULT, Result, RESULT_VERSION)

    def write_result(self, result: Result, reports: Mapping[str, bytes]) -> None:
        write_atomically(self.path / _RESULT, encode_result(result))
        self.write_reports(reports)

    def write_reports(self, reports: Mapping[str, bytes]) -> None:
        for name, content in reports.items():
            write_atomically(self.path / name, content)

    def test_dir(self, label: str) -> Path:
        if label not in self._test_dirs:
            self._test_dirs[label] = self.path / _JOBS / _folder_name(label)
        return self._test_dirs[label]

    def attempt_dir(self, label: str, attempt: int) -> Path:
        folder = self.test_dir(label) / str(attempt)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def save_curves(self, folder: Path, curves: Curves) -> str | None:
        """Keep the points for plots and baselines. Returns the value for `TestResult.curves`."""
        if not curves.series and not curves.bands:
            return None
        path = folder / "curves.msgpack"
        write_atomically(path, write_curves(curves))
        return self.relative(path)

    def load_curves(self, test: TestResult) -> Curves:
        if test.curves is None or not (self.path / test.curves).is_file():
            return Curves()
        return read_curves(self.path / test.curves)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Be the one process that watches this run. The claim ends with the process, however that ends."""
        with writing(self.path):
            lock = (self.path / _LOCK).open("a")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def is_watched(self) -> bool:
        return _is_locked(self.path / _LOCK)

    def request_cancel(self) -> None:
        """Ask whoever watches the run, now or later, to cancel it."""
        write_atomically(self.path / _CANCEL, b"")

    def cancel_requested(self) -> bool:
        return os.path.exists(f"{self.path}/{_CANCEL}")


def _folder_name(label: str) -> str:
    """Readable, and unique even where letter case is ignored or two labels differ only in odd characters."""
    slug = re.sub(r"[^A-Za-z0-9_=.-]+", "-", label).strip(".-")[:80]
    if slug != label or not label.islower():
        slug += "~" + hashlib.sha256(label.encode(errors="replace")).hexdigest()[:8]
    return slug


def _runs_dir(root: Path) -> Path:
    return root / ".traingate" / "runs"


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _make_room(out: Path, root: Path, listed: bool) -> None:
    present = [name for name in OWN_NAMES if os.path.lexists(out / name)]
    if not present:
        return
    if _STAMP not in present:
        raise UsageError(f"{out / present[0]} exists and is not from a traingate run. Give --out another folder.")
    earlier = RunFolder(out)
    if earlier.is_watched():
        raise UsageError(f"run {earlier.id} is still writing to {out}. Give --out another folder, or wait for it.")
    kept = state_dir(root) / "runs" / Path(earlier.id).name
    if kept.is_symlink():
        kept.unlink()
    elif not listed:  # a merged report must not enter the history
        kept = state_dir(root) / "unlisted" / kept.name
    if kept.exists():
        raise UsageError(f"{out} holds run {earlier.id}. Give --out another folder, or remove this one.")
    kept.mkdir(parents=True)
    for name in present:
        shutil.move(out / name, kept / name)
