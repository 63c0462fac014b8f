"""A whole workflow file."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from traingate.model.errors import UsageError
from traingate.suite.keys import Input, ManualTrigger, PullRequestTrigger, PushTrigger, Trigger, Triggers
from traingate.suite.loading import FILE_NAME, Suite
from traingate.suite.nodes import resolve_plain, shown
from traingate.suite.triggers import activity_types
from traingate.suite.workflow.jobs import Job, Jobs, literal
from traingate.suite.workflow.legs import Leg, coverage_notes, legs_of
from traingate.suite.workflow.steps import CLUSTER_VARIABLES, INSTALL_VARIABLE, SSH_VARIABLES, connect

_HEADER = """\
# Written by `traingate workflow`. Change the suite file and generate it again, rather than edit it.
# To gate merging, make `verdict` a required check.
"""
_DEFAULT_TRIGGERS = Triggers(
    push=PushTrigger(branches=("main", "master")), pull_request=PullRequestTrigger(), workflow_dispatch=ManualTrigger()
)


@dataclass(frozen=True, kw_only=True)
class WorkflowOptions:
    install: str | None = None  # a pip requirement; without one, a repository variable gives it
    split: bool = False
    allow_forks: bool = False


class Workflow(NamedTuple):
    text: str
    notes: list[str]  # what its user has still to do


def write_workflow(suite: Suite, options: WorkflowOptions) -> Workflow:
    legs = legs_of(suite)
    if options.split:
        _check_split(legs)
    document = {
        # GitHub evaluates no expression in a name, but refuses a file that has one there.
        "name": _inert(suite.name),
        "on": _triggers(suite.contents.triggers or _DEFAULT_TRIGGERS),
        "permissions": {"contents": "read"},
        "concurrency": {"group": _concurrency_group(suite), "cancel-in-progress": True},
        "defaults": {"run": {"shell": "bash"}},
        "env": _suite_file(suite),
        "jobs": _jobs(suite, legs, options),
    }
    text = _HEADER + _yaml({key: value for key, value in document.items() if value})
    return Workflow(text, _notes(legs, options) + coverage_notes(legs, suite))


def _jobs(suite: Suite, legs: list[Leg], options: WorkflowOptions) -> dict[str, Job]:
    maker = Jobs(suite, options.install or f"${{{{ vars.{INSTALL_VARIABLE} }}}}", options.allow_forks)
    jobs = {"plan": maker.plan(legs)}
    for leg in legs:
        jobs |= maker.split(leg) if options.split and leg.is_remote else maker.whole(leg)
    return jobs | {"verdict": maker.verdict(list(jobs))}


def _check_split(legs: list[Leg]) -> None:
    remote = [leg for leg in legs if leg.is_remote]
    if not remote:
        raise UsageError("--split is for jobs that outlive traingate. Give `ci` to a slurm or kubernetes target.")
    for entry in (entry for leg in remote for entry in leg.tests):
        stops = entry.node.entries.get("stop_after")
        if entry.needs or (stops and not stops.is_null):
            raise entry.node.error(
                f"{entry.path} has `{'needs' if entry.needs else 'stop_after'}`, which works only while one job "
                "watches the whole run. Leave out --split."
            )


def _triggers(triggers: Triggers) -> dict[str, Any]:
    if triggers.pull_request_target:
        raise UsageError(
            "On pull_request_target a workflow checks out the base branch, so it would pass without testing the "
            "change, and checking out the change would hand it your secrets. Use pull_request in the suite's `on`."
        )
    events: dict[str, Any] = {}
    for event in Triggers.__struct_fields__:
        trigger = getattr(triggers, event)
        if isinstance(trigger, tuple):
            events[event] = list({str(keys): keys for keys in (_trigger(event, one) for one in trigger)}.values())
        elif trigger is not None:
            events[event] = _trigger(event, trigger) or None
    return events


def _trigger(event: str, trigger: Trigger) -> dict[str, Any]:
    """The keys that GitHub knows. `labels` and `select` are applied by the job that plans."""
    keys = {key: value for key, value in msgspec.to_builtins(trigger).items() if key not in ("labels", "select")}
    if isinstance(trigger, PullRequestTrigger) and trigger.labels:
        keys["types"] = activity_types(event, trigger)
    if isinstance(trigger, ManualTrigger) and trigger.inputs:
        keys["inputs"] = {name: _input(declared) for name, declared in trigger.inputs.items()}
    # A wildcard keeps `${{` in a branch's name from being taken for an expression.
    return {
        key: [text.replace("${{", "*{{") for text in value] if isinstance(value, tuple | list) else value
        for key, value in keys.items()
    }


def _input(declared: Input) -> dict[str, Any]:
    keys: dict[str, Any] = {"type": declared.type} | msgspec.to_builtins(declared)
    keys |= {key: _inert(value) for key, value in keys.items() if isinstance(value, str)}
    if declared.options:
        keys["options"] = [_inert(option) for option in declared.options]
    if declared.default is not None and declared.type in ("boolean", "number"):
        keys["default"] = resolve_plain(declared.default)
    return keys


def _inert(text: str) -> str:
    return text.replace("${{", "$ {{")


def _concurrency_group(suite: Suite) -> str:
    """A run cancels the older one of its pull request, branch or schedule.

    A manual run cancels none, since its inputs may differ. Nor does a push where tests have `paths`: the older push
    may concern tests that the newer one doesn't.
    """
    alone = "github.event_name == 'workflow_dispatch'"
    if any(entry.paths for entry in suite.contents.ordered):
        alone = f"({alone} || github.event_name == 'push')"
    return f"${{{{ github.workflow }}}}-${{{{ {alone} && github.run_id || github.event.schedule || github.ref }}}}"


def _suite_file(suite: Suite) -> dict[str, str]:
    path = suite.path or suite.root / FILE_NAME
    here = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
    top = next((folder for folder in path.parents if os.path.exists(folder / ".git")), here)
    relative = path.relative_to(top).as_posix()
    return {} if relative == FILE_NAME else {"TRAINGATE_FILE": literal(relative)}


def _notes(legs: list[Leg], options: WorkflowOptions) -> list[str]:
    notes = []
    if not options.install:
        notes.append(
            f"Say where traingate comes from: use --install, or set the repository variable {INSTALL_VARIABLE}."
        )
    for leg in legs:
        if "ci" not in leg.node.entries:
            notes.append("No target has `ci`, so the tests will run on the CPU of a GitHub-hosted machine.")
        if leg.is_hosted and not leg.ci.steps and any("env" not in step for step in connect(leg)):
            needed = " and ".join(SSH_VARIABLES if leg.target.backend == "slurm" else CLUSTER_VARIABLES)
            notes.append(
                f"A hosted runner can't reach {shown(leg.name)}. Give its `ci.env` {needed}, or add `ci.steps`."
            )
    return notes


def _yaml(document: dict[str, Any]) -> str:
    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import LiteralScalarString

    def styled(value: Any) -> Any:
        """A copy, so that no anchors are written, with scripts as blocks."""
        if isinstance(value, dict):
            return {key: styled(child) for key, child in value.items()}
        if isinstance(value, list | tuple):
            return [styled(child) for child in value]
        is_block = isinstance(value, str) and "\n" in value and value.replace("\n", "").isprintable()
        return LiteralScalarString(value) if is_block and not value[0].isspace() else value

    writer, text = YAML(pure=True), io.StringIO()
    writer.width = 1 << 20
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(styled(document), text)
    return text.getvalue()
