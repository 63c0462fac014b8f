"""Loading suites in process."""

import subprocess
import textwrap

import pytest

from traingate.model.errors import UsageError
from traingate.suite import Placement, Selection, load_suite


def load(folder, text, *overrides):
    path = folder / "traingate.yaml"
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return load_suite(path, overrides)


def plan_of(suite, *names, env=None, on=None, **selection):
    return suite.plan(Selection(names, **selection), on or Placement(), env or {})


def jobs_of(suite, *names, **how):
    return {job.name: job for job in plan_of(suite, *names, **how).jobs}


def only_job(folder, keys, *overrides, **how):
    """The job of a suite whose one test has these keys, one a line, and runs `train` unless they say otherwise."""
    keys = textwrap.dedent(keys).strip()
    keys = keys if keys.startswith(("run:", "pytest:")) else f"run: train\n{keys}"
    (job,) = plan_of(load(folder, "tests:\n  a:\n" + textwrap.indent(keys, "    ") + "\n", *overrides), **how).jobs
    return job


def refusal(function, *arguments, **options):
    with pytest.raises(UsageError) as raised:
        function(*arguments, **options)
    return str(raised.value)


def git(folder, *arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=folder, text=True).strip()


def commit(folder, *paths):
    """Change these files, commit everything, and return the commit's id."""
    if not (folder / ".git").exists():
        git(folder, "init", "-q", "-b", "main")
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("a") as file:
            file.write(f"# a change to {path}\n")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "change")
    return git(folder, "rev-parse", "HEAD")
