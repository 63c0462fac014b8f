"""What types alone can't say: keys that exclude each other, and checks that could never fail or never pass."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct

from traingate.model.causes import NEVER_RETRIED
from traingate.model.checks import Bounds, Checks, LogCheck, Metric, StepsCheck
from traingate.model.job import Prepare
from traingate.model.target import CiLeg, Registry
from traingate.suite.keys import TestKeys
from traingate.suite.nodes import Node, shown

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ALL_OFF = Checks(exit_code=False, finite=False, divergence=False, evidence=False, cases=False)


def check_variable_names(names: Iterable[tuple[str, Node]], path: str) -> None:
    for name, node in names:
        if not _VARIABLE.fullmatch(name):
            raise node.error(f"{path}: {shown(name)} is not a variable's name. Use letters, digits and underscores.")


def _bounds(bounds: Bounds, node: Node, path: str) -> None:
    if bounds == Bounds():
        raise node.error(
            f"{path} sets no bound, so it could not fail. Give one of {', '.join(Bounds.__struct_fields__)}."
        )
    for kind in ("median", "final"):
        above, below = getattr(bounds, f"{kind}_above"), getattr(bounds, f"{kind}_below")
        if above is not None and below is not None and above >= below:
            raise node.error(f"{path} asks for a value above {above:g} and below {below:g}. Swap the two.")


def _log(log: LogCheck, node: Node, path: str) -> None:
    if log == LogCheck():
        raise node.error(f"{path} asks for nothing, so it could not fail. Give `contains`, `matches` or `lacks`.")
    for key, child in node.entries.items():
        for item in child.items:
            if not item.text.strip():
                raise item.error(f"{path}.{key} holds an empty text, which every log has. Give the text.")
            if key != "matches" and "\n" in item.text.strip("\n"):
                raise item.error(f"{path}.{key} is looked for line by line. Give each line as a text of its own.")
            if key == "matches" and all(re.search(item.text, line) for line in ("", "\a")):
                raise item.error(f"{path}.matches: {shown(item.text)} matches every log. Make it ask for something.")


def _steps(steps: StepsCheck, node: Node, path: str) -> None:
    if steps == StepsCheck():
        raise node.error(
            f"{path} asks for nothing, so it could not fail. Give a number, `at_least`, `first` or `last`."
        )
    if steps.first is not None and steps.last is not None and steps.first > steps.last:
        raise node.error(f"{path} has its first step after its last. Swap the two.")


def _checks(checks: Checks, node: Node, path: str) -> None:
    for key in ("files", "metrics", "same_loss_as", "baseline"):
        child = node.entries.get(key)
        if child and not child.is_null and getattr(checks, key) in ((), {}, ""):
            raise child.error(f"{path}.{key} is empty, so it could not fail. Fill it in, or remove it.")
    for pattern in checks.files:
        if not pattern or pattern.startswith("/") or ".." in PurePosixPath(pattern).parts:
            raise node.entries["files"].error(
                f"{path}.files: {shown(pattern)} is not inside the output folder. Give a path relative to it."
            )
    if not isinstance(checks.exit_code, bool) and not 0 <= checks.exit_code <= 255:
        raise node.entries["exit_code"].wrong(f"{path}.exit_code", "from 0 to 255")
    if isinstance(checks.baseline, str) and checks.baseline.lower() in ("yes", "no", "on", "off"):
        raise node.entries["baseline"].wrong(f"{path}.baseline", "true, false or a file")
    if checks.exit_code is False and checks == _ALL_OFF:
        raise node.error(f"{path} turns every check off, so the test could not fail. Keep at least one.")


def _metric(metric: Metric, node: Node, path: str) -> None:
    in_file = metric.file is not None and metric.key is not None and metric.pattern is None
    in_log = metric.pattern is not None and metric.file is None and metric.key is None
    if not (in_file or in_log):
        raise node.error(f"{path} must say where to read it. Give either `pattern`, or both `file` and `key`.")


def _prepare(prepare: Prepare, node: Node, path: str) -> None:
    if not prepare.run.strip():
        raise node.error(f"{path}.run is empty. Give the script that fills $TRAINGATE_DATA.")


def _registry(registry: Registry, node: Node, path: str) -> None:
    # The value is not echoed, since it may be the password itself.
    if not _VARIABLE.fullmatch(node.entries["password_secret"].text):
        raise node.error(f"{path}.password_secret must be the name of the variable that holds the password.")


def _ci(leg: CiLeg, node: Node, path: str) -> None:
    if not leg.runs_on:
        raise node.error(f"{path}.runs_on is empty. Give a runner's label, such as ubuntu-latest.")
    if leg.env:
        check_variable_names(node.entries["env"].entries.items(), f"{path}.env")
    for step in node.entries["steps"].items if leg.steps else ():
        if ("run" in step.entries) == ("uses" in step.entries):
            raise step.error(f"{path}.steps: a step has either `run` or `uses`, as on GitHub. Give one of them.")


def _test(test: TestKeys, node: Node, path: str) -> None:
    if test.run is not None and test.pytest is not None:
        raise node.entries["pytest"].error(f"{path} has both `run` and `pytest`. Keep one.")
    if test.run is not None and not "".join(test.run[:1] if isinstance(test.run, tuple) else test.run).strip():
        raise node.entries["run"].error(f"{path}.run is empty. Give the command that trains.")
    for name in test.secrets:
        if name in test.env:
            raise node.entries["env"].error(f"{path} has {name} under both `env` and `secrets`. Keep it in one.")
    for cause in test.retry_on:
        if cause in NEVER_RETRIED:
            raise node.entries["retry_on"].error(
                f"{path}.retry_on can't name {cause}: an attempt that happened to pass would hide a bug. Remove it."
            )
    if test.copies is not None and test.processes != 1:
        raise node.entries["copies"].error(
            f"{path} has both `copies` and `processes`. A copy is one process: keep one."
        )
    if test.devices == 0 and "per_device" in (test.copies, test.processes):
        raise node.entries["devices"].error(f"{path} is `per_device` with no devices. Give a number, or `all`.")


RULES: dict[type[Struct], Callable[[Any, Node, str], None]] = {
    Bounds: _bounds,
    LogCheck: _log,
    StepsCheck: _steps,
    Checks: _checks,
    Metric: _metric,
    Prepare: _prepare,
    Registry: _registry,
    CiLeg: _ci,
    TestKeys: _test,
}
