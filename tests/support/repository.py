"""Small git repositories."""

import os
import subprocess

_IDENTITY = ("-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")


def git(root, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", *_IDENTITY, "-C", root, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


def commit(root, files):
    """Write these files and commit everything. Returns the commit."""
    root.mkdir(exist_ok=True)
    if not (root / ".git").exists():
        git(root, "init", "--initial-branch=main")
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    git(root, "add", "--all")
    git(root, "commit", "--allow-empty", "--message=Change")
    return git(root, "rev-parse", "HEAD")


def fingerprint(root):
    """Every file of the checkout and of its repository, but for traingate's own."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and ".traingate" not in path.parts}
