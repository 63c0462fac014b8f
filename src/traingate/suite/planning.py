"""From a selection to jobs. Variables are filled in only for the tests and targets that are selected."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from traingate.model.errors import UsageError
from traingate.model.job import Environment, Job
from traingate.model.target import Target
from traingate.model.units import Arch
from traingate.suite.calls import input_variables
from traingate.suite.entries import Entry, KeyReader
from traingate.suite.expressions import Scope, UnsetVariableError
from traingate.suite.jobs import make_job
from traingate.suite.keys import Triggers
from traingate.suite.layering import apply_settings, merge, read_settings
from traingate.suite.names import Names
from traingate.suite.nodes import Node, nearest, shown
from traingate.suite.places import check_name, own_target, read_environment, read_target
from traingate.suite.plan import Decision, Placement, Plan
from traingate.suite.selection import Choice, Selection, choose


@dataclass(frozen=True)
class Contents:
    """All that was read from a suite file."""

    names: Names
    ordered: list[Entry]  # each after those that it needs
    targets: Mapping[str, Node]
    environments: Mapping[str, Node]
    triggers: Triggers | None
    secrets: frozenset[str]
    reader: KeyReader
    is_command: bool  # one command with no suite file


class Place(NamedTuple):
    name: str
    target: Target
    arch: Arch


class Planner:
    def __init__(self, contents: Contents, placement: Placement, environ: Mapping[str, str]) -> None:
        self._contents = contents
        self._placement = placement
        self._environ = environ
        self._scope = Scope(contents.secrets, environ)
        self._places: dict[tuple[str, Node | None], Place] = {}
        self._environments: dict[tuple[str, Arch], Environment] = {}

    def plan(self, selection: Selection, *, with_jobs: bool) -> Plan:
        contents = self._contents
        if self._placement.target:
            self._check_target(self._placement.target)
        inputs = input_variables(selection.event, contents.triggers, self._environ)
        self._scope = replace(self._scope, environ={**self._environ, **inputs})
        choice = choose(selection, contents.names, contents.triggers)
        wanted = self._with_needs(choice.asked)
        skipped = self._unsupported(wanted, lenient=not with_jobs)
        skipped = {name: replace(decision, asked=name in choice.asked) for name, decision in skipped.items()}
        reasons = self._with_needs({name: why for name, why in choice.asked.items() if name not in skipped})
        running = [entry for entry in contents.ordered if entry.name in reasons]
        jobs = {entry.name: self._job(entry, inputs) for entry in running} if with_jobs else {}
        decisions = (
            skipped.get(name) or self._decision(name, reasons, choice, jobs.get(name))
            for name in contents.names.entries
        )
        kept = [f"{shown(name)} is excluded, but is {reasons[name]}." for name in reasons if name in choice.excluded]
        return Plan(
            tuple(jobs.values()),
            tuple(decisions),
            choice.no_tests_called_for,
            (*choice.notes, *kept, *self._without_devices(jobs)),
        )

    def place(self, name: str, changes: Node | None = None, scope: Scope | None = None) -> Place:
        """A target with its remembered settings, and then with the keys that a test changes."""
        if (name, changes) in self._places:
            return self._places[name, changes]
        self._check_target(name)
        node, scope = self._contents.targets[name], scope or self._scope
        if name == self._placement.remembered:
            node = apply_settings(node, read_settings(self._placement.remembered_settings, f"use {name}"))
        if changes:
            node = merge(node, changes)
        # The architecture follows from the target, whose other keys may then name it.
        arch = self._placement.arch or self._placement.arch_of(read_target(name, node, replace(scope, arch="cpu")))
        place = Place(name, read_target(name, node, replace(scope, arch=arch)), arch)
        if not (changes and changes.dynamic):
            self._places[name, changes] = place
        return place

    def environment(self, name: str, arch: Arch) -> Environment:
        if (name, arch) not in self._environments:
            node = self._contents.environments[name]
            self._environments[name, arch] = read_environment(name, node, replace(self._scope, arch=arch))
        return self._environments[name, arch]

    def _check_target(self, name: str) -> None:
        if name not in self._contents.targets:
            stale = " `traingate use` remembered it; use another." * (name == self._placement.remembered)
            choices = nearest(name, self._contents.targets, "targets")
            raise UsageError(f"The suite has no target {shown(name)}.{choices}{stale}")

    def _place_of(self, entry: Entry) -> Place:
        scope, forced = entry.within(self._scope), self._placement.target
        try:
            own = own_target(entry.node, replace(scope, arch="cpu"), self._contents.targets, entry.path)
        except UnsetVariableError:
            if not forced:
                raise
            own = None
        name = forced or (own and own[0].text) or self._placement.remembered or "local"
        return self.place(name, own[1], scope) if own and own[0].text == name and own[1].entries else self.place(name)

    def _arch_of(self, entry: Entry) -> Arch:
        return self._placement.arch or self._place_of(entry).arch

    def _with_needs(self, asked: Mapping[str, str]) -> dict[str, str]:
        reasons = dict(asked)
        for entry in reversed(self._contents.ordered):
            for name in entry.needs if entry.name in reasons else ():
                reasons.setdefault(name, f"needed by {shown(entry.name)}")
        return reasons

    def _unsupported(self, wanted: Mapping[str, str], *, lenient: bool) -> dict[str, Decision]:
        skipped: dict[str, Decision] = {}
        for entry in self._contents.ordered:
            if entry.name not in wanted:
                continue
            try:
                supported = self._supported(entry)
                arch = self._arch_of(entry) if supported else None
            except UnsetVariableError:
                if not lenient:
                    raise
                supported, arch = (), None
            if supported and arch not in supported:
                reason = f"its arch is {', '.join(supported)}, and this is {arch}"
                skipped[entry.name] = Decision(entry.name, False, reason, True, "cpu" not in supported)
            elif missing := next((skipped[name] for name in entry.needs if name in skipped), None):
                reason = f"it needs {shown(missing.name)}, which is skipped for its arch"
                skipped[entry.name] = replace(missing, name=entry.name, reason=reason)
        return skipped

    def _supported(self, entry: Entry) -> tuple[Arch, ...]:
        node = entry.node.entries.get("arch")
        if node is None:
            return ()
        scope = replace(entry.within(self._scope), arch=self._arch_of(entry)) if node.dynamic else self._scope
        return self._contents.reader.value("arch", node, scope, entry.path) or ()

    def _job(self, entry: Entry, inputs: Mapping[str, str]) -> Job:
        place = self._place_of(entry)
        scope = replace(entry.within(self._scope), arch=place.arch) if entry.node.dynamic else self._scope
        # Its own target was read above, and may hold variables that only another target needs.
        test = entry.node.holding({key: node for key, node in entry.node.entries.items() if key != "target"})
        keys = self._contents.reader.keys(test, scope, entry.path)
        if self._contents.is_command and keys.devices is None and place.arch != "cpu":
            keys = structs.replace(keys, devices="all")  # as the command would have without traingate
        environment = None
        if keys.environment:
            name = scope.fill(test.entries["environment"])
            check_name(name, self._contents.environments, f"{entry.path}.environment", "environment")
            environment = self.environment(keys.environment, place.arch)
        env = {name: value for name, value in inputs.items() if name not in self._contents.secrets} | keys.env
        placed = {"target_name": place.name, "arch": place.arch, "environment": environment, "env": env}
        return make_job(entry.name, keys, place.target, entry.twin, needs=entry.needs, tags=entry.tags, **placed)

    def _without_devices(self, jobs: Mapping[str, Job]) -> list[str]:
        entries = (self._contents.names.entries[name] for name, job in jobs.items() if job.arch != "cpu")
        families = {
            entry.family: None
            for entry in entries
            if "devices" not in entry.node.entries and not jobs[entry.name].devices and self._supported(entry)
        }
        return [f"{shown(name)} names an `arch` but no `devices`, so it is given no accelerator." for name in families]

    def _decision(self, name: str, reasons: Mapping[str, str], choice: Choice, job: Job | None) -> Decision:
        if name not in reasons:
            return Decision(name, False, choice.refused[name])
        supported = self._supported(self._contents.names.entries[name]) if job else ()
        needs_accelerator = "cpu" not in supported if supported else bool(job and job.devices)
        return Decision(
            name, True, reasons[name] or "nothing leaves it out", False, needs_accelerator, name in choice.asked
        )
