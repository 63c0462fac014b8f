"""What `use` remembers for one checkout."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from traingate.model.errors import UsageError

_NAME = "settings.json"
_VERSION = 1


class _Settings(msgspec.Struct):
    version: int
    target: str
    settings: tuple[str, ...] = ()


def remembered(root: Path) -> tuple[str | None, tuple[str, ...]]:
    """The target that `use` chose, and its KEY=VALUE settings."""
    path = root / ".traingate" / _NAME
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_Settings)
    except (FileNotFoundError, NotADirectoryError):
        return None, ()
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} can't be read ({error}). Run `traingate use TARGET` to write it again.") from None
    if saved.version != _VERSION:
        raise UsageError(f"{path} is from another version of traingate. Run `traingate use TARGET` to write it again.")
    return saved.target, saved.settings


def remember(root: Path, target: str, settings: Sequence[str]) -> None:
    from traingate.store.runs import state_dir, write_atomically  # late: it imports NumPy

    write_atomically(state_dir(root) / _NAME, msgspec.json.encode(_Settings(_VERSION, target, tuple(settings))) + b"\n")
