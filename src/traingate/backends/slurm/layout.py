"""Names on the cluster. They follow from the run and the launch alone, so any process can find a job again.

WORKDIR/cache-PROJECT/              $TRAINGATE_CACHE, unless `data_dir` is set
WORKDIR/traingate-PROJECT-RUN/      private to the user
    heartbeat, detached             what `cancel --orphans` goes by
    tree/, scratch-KEY/
    closed-LAUNCH                   this launch must never be submitted (again)
    job-LAUNCH/                     job.sh, node.sh, secrets, id, slurm.log
        turn-N/                     log-NODE and output/, anew each time Slurm starts the job
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable

from traingate.model.errors import UsageError
from traingate.model.launch import Launch, Workspace
from traingate.model.target import SlurmTarget

DEFAULT_WORKDIR = ".traingate-slurm"
RECORD = "traingate/1"  # starts each line of slurm.log that is not Slurm's own; the number is the layout's version


def from_home(path: str) -> str:
    """A path that is absolute, or starts with `./` and is meant from the home folder."""
    return path if path.startswith("/") else f"./{re.sub('^~(/|$)', '', path)}"


def home_word(path: str) -> str:
    """The same as one word of bash."""
    return shlex.quote(path) if path.startswith("/") else f'"$HOME"/{shlex.quote(from_home(path)[2:])}'


def workdir(target: SlurmTarget) -> str:
    return from_home(target.workdir or DEFAULT_WORKDIR).rstrip("/")


def run_folder(target: SlurmTarget, workspace: Workspace) -> str:
    return f"{workdir(target)}/traingate-{workspace.project}-{workspace.run_id}"


def tree_name(launch: Launch, workspace: Workspace) -> str:
    return "tree" if launch.tree == workspace.root else f"tree-{digest(str(launch.tree))}"


def job_name(launch: Launch, workspace: Workspace) -> str:
    words = (re.sub(r"[^A-Za-z0-9_.=]+", "-", text)[:30].strip("-") for text in (workspace.name, launch.job.name))
    return "-".join([*filter(None, words), launch.id])


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def refuse_characters(what: str, text: str, characters: Iterable[str], tool: str) -> None:
    for character in characters:
        if character in text:
            raise UsageError(f"{what} is {text!r}, but {tool} can't carry the {character!r} in it; choose another.")
