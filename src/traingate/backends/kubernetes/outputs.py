"""Makes one output folder of those of a job's pods."""

import filecmp
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from traingate.backends.tree import unpack_output


def merge_outputs(archives: Mapping[int, Path], into: Path) -> None:
    """As if the pods had shared a disk, but where two wrote different files of one name, the later is under node-N/."""
    for position, (node, archive) in enumerate(sorted(archives.items())):
        if position == 0:
            unpack_output(archive, into)
        else:
            with tempfile.TemporaryDirectory(dir=into.parent) as folder:
                unpack_output(archive, Path(folder))
                _move(Path(folder), into, into / f"node-{node}")
        archive.unlink()


def _move(source: Path, into: Path, aside: Path) -> None:
    for path in list(source.iterdir()):
        place = into / path.name
        plain = not (path.is_symlink() or place.is_symlink())
        if not os.path.lexists(place):
            path.rename(place)
        elif plain and path.is_dir() and place.is_dir():
            _move(path, place, aside / path.name)
        elif plain and not (path.is_file() and place.is_file() and filecmp.cmp(path, place, shallow=False)):
            aside.mkdir(parents=True, exist_ok=True)
            path.replace(aside / path.name)
