"""What git says about the project. Everything works without git, too."""

import hashlib
import re
import subprocess
from pathlib import Path


def commit_of(root: Path) -> tuple[str | None, bool]:
    """The commit, and whether tracked files differ from it."""
    status = _git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    commit = re.search(r"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)
    dirty = any(not line.startswith("#") for line in status.splitlines())
    return (commit[1], dirty) if commit else (None, False)


def code_id(root: Path, commit: str | None, dirty: bool) -> str:
    """Changes with the commit and with any edit of a tracked file. Empty outside git."""
    changes = _git(root, "diff-index", "--patch", "--binary", "HEAD", "--", ".") if dirty else ""
    return hashlib.sha256(f"{commit}{changes}".encode()).hexdigest()[:16] if commit else ""


def project_id(root: Path, name: str) -> str:
    """The same for every clone of a project, by SSH or HTTPS, so that one can find another's orphans."""
    origin = _git(root, "config", "--get", "remote.origin.url").strip()
    place = re.sub(r"^(\w+://)?([^@/]*@)?|(\.git)?/?$", "", origin).replace(":", "/") if origin else str(root)
    return hashlib.sha256(f"{place}\n{name}".encode(errors="replace")).hexdigest()[:12]


def _git(root: Path, *arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
