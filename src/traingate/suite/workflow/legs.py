"""The legs of a workflow: a target, its runner, its architecture, and the tests that it can run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from traingate.devices import arch_of_target
from traingate.model.errors import UsageError
from traingate.model.target import CiLeg, Target
from traingate.model.units import Arch
from traingate.suite.convert import LATER, read_struct
from traingate.suite.entries import Entry
from traingate.suite.events import CiEvent
from traingate.suite.expressions import Scope, Unknown, variables_in
from traingate.suite.loading import Suite
from traingate.suite.nodes import Node, child_path, shown
from traingate.suite.places import own_target, read_target, registry_secrets
from traingate.suite.plan import Placement, Plan
from traingate.suite.selection import Selection

EXCLUDE = "TRAINGATE_EXCLUDE"
_GITHUB_HOSTED = re.compile(r"(ubuntu|macos)-(latest|slim|[0-9.]+)(-arm)?")


@dataclass(frozen=True)
class Leg:
    id: str  # of its job
    name: str  # of its target
    target: Target  # without the keys that are filled in at run time
    node: Node
    ci: CiLeg
    arch: Arch = "cpu"
    exclude: tuple[str, ...] = ()  # tests whose own target is another leg
    tests: tuple[Entry, ...] = ()

    @property
    def is_hosted(self) -> bool:
        """Whether it runs on one of GitHub's own standard machines."""
        runs_on = self.ci.runs_on
        labels = (runs_on,) if isinstance(runs_on, str) else runs_on
        return len(labels) == 1 and not isinstance(labels, dict) and bool(_GITHUB_HOSTED.fullmatch(labels[0]))

    @property
    def is_remote(self) -> bool:
        return self.target.backend in ("slurm", "kubernetes")


def slug(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())[:40].strip("-")


def legs_of(suite: Suite) -> list[Leg]:
    """One for each target with `ci`. With none, the suite runs on a GitHub-hosted machine."""
    targets = suite.contents.targets
    names = [name for name, node in targets.items() if "ci" in node.entries and not node.entries["ci"].is_null]
    owners = {entry.name: _own_target(entry, suite) for entry in suite.contents.ordered}
    legs: dict[str, Leg] = {}
    for name in names or ["local"]:
        node, path = targets[name], child_path("targets", name)
        ci = read_struct(CiLeg, node.entries["ci"], f"{path}.ci") if names else CiLeg()
        job = f"test-{slug(name)}".rstrip("-")
        while any(other == job or other.startswith(f"{job}_") for other in legs):
            job += "-2"
        elsewhere = {test for test, owner in owners.items() if owner in names and owner != name}
        leg = Leg(job, name, _as_far_as_known(name, node), node, ci, exclude=_shortest_names(elsewhere, suite))
        leg = replace(
            leg, arch=_arch(leg, [entry for entry in suite.contents.ordered if entry.name not in elsewhere], suite)
        )
        decisions = _explain(suite, leg, None, {}).decisions
        selected = {decision.name for decision in decisions if decision.selected}
        if lost := next((one for one in decisions if one.wrong_arch and names and owners[one.name] == name), None):
            raise suite.contents.names.entries[lost.name].node.error(
                f"{shown(lost.name)} would never run in CI: it belongs to the leg {shown(name)}, where {lost.reason}. "
                "A leg is one machine, so a test and all that it needs must support that leg's arch."
            )
        if not selected:
            raise (node if names else suite.contents.ordered[0].node).error(
                f"no test could run on {path}, whose arch is {leg.arch}. "
                "Give `ci` only to targets with an `arch` that some test supports."
            )
        legs[job] = replace(leg, tests=tuple(entry for entry in suite.contents.ordered if entry.name in selected))
    return list(legs.values())


def legs_for_event(suite: Suite, event: CiEvent, environ: Mapping[str, str]) -> list[tuple[Leg, Plan]]:
    return [(leg, _explain(suite, leg, event, environ)) for leg in legs_of(suite)]


def coverage_notes(legs: list[Leg], suite: Suite) -> list[str]:
    """The tests that CI would not run, or not where they ask to be run."""
    covered, names = {entry.name for leg in legs for entry in leg.tests}, {leg.name for leg in legs}
    notes = []
    for entry in suite.contents.ordered:
        owner = _own_target(entry, suite)
        if entry.name not in covered:
            notes.append(f"No leg runs {shown(entry.name)}.")
        elif owner and owner not in ("local", *names):
            notes.append(f"{shown(entry.family)} will run on every leg, and not on {shown(owner)}, which has no `ci`.")
    return list(dict.fromkeys(notes))


def secrets_of(leg: Leg, suite: Suite) -> list[str]:
    nodes = (entry.node.entries.get("secrets") for entry in leg.tests)
    names = {item.text for node in nodes if node for item in node.items} | registry_secrets(leg.node)
    for entry in leg.tests:
        if _own_target(entry, suite) == leg.name:
            names |= registry_secrets(entry.node.entries["target"])
    return sorted(names)


def variables_of(leg: Leg, suite: Suite) -> list[str]:
    """The variables that this leg's target, tests and environments fill in."""
    nodes = [node for key, node in leg.node.entries.items() if key != "ci"]
    nodes += {entry.node for entry in leg.tests}
    nodes += suite.contents.environments.values()
    return sorted(set().union(*map(variables_in, nodes)))


def _explain(suite: Suite, leg: Leg, event: CiEvent | None, environ: Mapping[str, str]) -> Plan:
    own = leg.ci.env.get(EXCLUDE, "")
    selection = Selection(exclude=("" if "${{" in own else own, *leg.exclude), event=event)
    try:
        return suite.explain(selection, Placement(target=leg.name, arch=leg.arch), environ)
    except UsageError as error:
        raise leg.node.error(f"{child_path('targets', leg.name)}: {error}") from None


def _own_target(entry: Entry, suite: Suite) -> str | None:
    own = own_target(entry.node, entry.within(Scope()), suite.contents.targets, entry.path)
    return own[0].text if own and not isinstance(own[0], Unknown) else None


def _shortest_names(tests: set[str], suite: Suite) -> tuple[str, ...]:
    entries = suite.contents.names.entries.values()
    partly = {entry.family for entry in entries if entry.name not in tests}
    return tuple(dict.fromkeys(e.name if e.family in partly else e.family for e in entries if e.name in tests))


def _as_far_as_known(name: str, node: Node) -> Target:
    for key in ("backend", "arch"):
        if key in node.entries and node.entries[key].dynamic:
            raise node.entries[key].error(
                f"{child_path('targets', name)}.{key} decides what the workflow does, so write it with no expression."
            )
    return read_target(name, node.holding({k: v for k, v in node.entries.items() if not v.dynamic}), Scope())


def _arch(leg: Leg, tests: list[Entry], suite: Suite) -> Arch:
    """A leg always states one, so that a runner which has lost its accelerator can't pass as a CPU machine."""
    if stated := arch_of_target(leg.target):
        return stated
    if leg.is_hosted and not leg.is_remote:
        return "cpu"

    def value(entry: Entry, key: str) -> Any:
        node = entry.node.entries.get(key)
        found = node and suite.contents.reader.value(key, node, entry.within(Scope()), entry.path)
        return None if found is LATER else found

    accelerators = {arch for entry in tests for arch in value(entry, "arch") or ()} - {"cpu"}
    if len(accelerators) == 1:
        return accelerators.pop()  # type: ignore[no-any-return]
    wants_devices = any(
        value(entry, "devices") or "per_device" in (value(entry, "copies"), value(entry, "processes"))
        for entry in tests
    )
    if not accelerators and not wants_devices:
        return "cpu"
    raise leg.node.error(
        f"the target {shown(leg.name)} has `ci` and tests that use accelerators, so it must say which kind it has. "
        "Give it an `arch`, such as `arch: cuda`."
    )
