"""Whether an event calls for tests, by GitHub's rules for `on:`."""

from collections.abc import Mapping
from typing import NamedTuple

from traingate.model.errors import UsageError
from traingate.suite.convert import fields_of
from traingate.suite.events import CiEvent
from traingate.suite.filters import matches
from traingate.suite.keys import (
    ActivityTrigger,
    MergeGroupTrigger,
    PullRequestTrigger,
    PushTrigger,
    ScheduleTrigger,
    Texts,
    Trigger,
    Triggers,
)
from traingate.suite.nodes import nearest, shown
from traingate.suite.triggers import ACTIVITY_TYPES, activity_types, declared_inputs, input_variable


class Call(NamedTuple):
    refusal: str | None = None  # why the event calls for no tests
    select: str | None = None
    by_path: bool = False  # whether the answer would depend on the changed files
    note: str | None = None


def call_of(event: CiEvent, triggers: Triggers | None) -> Call:
    if triggers is None:
        return Call(note="The suite has no `on`, so every event calls for its tests.")
    trigger = getattr(triggers, event.name) if event.name in fields_of(Triggers) else None
    if trigger is None:
        return Call(f"the suite's `on` has no {shown(event.name)}")
    if isinstance(trigger, tuple):
        return _scheduled(event, trigger)
    refusal = _by_type(event, trigger) or _by_ref(event, trigger) or _by_label(event, trigger)
    if not isinstance(trigger, PushTrigger | PullRequestTrigger):
        return Call(refusal, trigger.select)
    return Call(refusal or _by_path(event, trigger), trigger.select, bool(trigger.paths or trigger.paths_ignore))


def input_variables(event: CiEvent | None, triggers: Triggers | None, environ: Mapping[str, str]) -> dict[str, str]:
    """A manual run's inputs as variables. One that is set already wins over the payload, and that over a default."""
    declared = declared_inputs(triggers)
    given: dict[str, str] = {}
    if event and event.name == "workflow_dispatch":
        given = {name: one.default for name, one in declared.items() if one.default is not None} | dict(event.inputs)
    variables = {input_variable(name): value for name, value in given.items()}
    return variables | {
        name: environ[name] for name in (*map(input_variable, declared), *variables) if environ.get(name)
    }


def _scheduled(event: CiEvent, schedules: tuple[ScheduleTrigger, ...]) -> Call:
    due = [schedule for schedule in schedules if event.cron is None or schedule.cron.split() == event.cron.split()]
    note = None
    if not due:
        # The workflow and the suite have drifted apart. That must not end the nightly run without a word.
        due = list(schedules)
        note = f"No schedule of the suite is {shown(event.cron or '')}, so all apply. Generate the workflow again."
    selects = [schedule.select for schedule in due]
    if not all(selects):
        return Call(note=note)
    return Call(select=selects[0] if len(due) == 1 else " or ".join(f"({select})" for select in selects), note=note)


def _by_type(event: CiEvent, trigger: Trigger) -> str | None:
    if not isinstance(trigger, ActivityTrigger) or event.action is None:
        return None
    types = activity_types(event.name, trigger)
    return None if event.action in types else f"the type {shown(event.action)} is not one of {', '.join(types)}"


def _by_ref(event: CiEvent, trigger: Trigger) -> str | None:
    if event.deleted:
        return f"the push deleted {shown(event.short_ref)}"
    if not isinstance(trigger, PushTrigger | MergeGroupTrigger) or event.ref is None:
        return None
    branches = trigger.branches, trigger.branches_ignore
    tags = (trigger.tags, trigger.tags_ignore) if isinstance(trigger, PushTrigger) else ((), ())
    noun, key, (wanted, ignored), other = (
        ("tag", "tags", tags, branches) if event.is_tag else ("branch", "branches", branches, tags)
    )
    what = f"the {noun} {shown(event.short_ref)}"
    if not (wanted or ignored) and any(other):
        return f"{what} was pushed, and on.push has filters only for {'branches' if event.is_tag else 'tags'}"
    if wanted and not matches(wanted, event.short_ref):
        return f"{what} doesn't match on.{event.name}.{key}: {_listed(wanted)}"
    if matches(ignored, event.short_ref):
        return f"{what} matches on.{event.name}.{key}-ignore: {_listed(ignored)}"
    return None


def _by_label(event: CiEvent, trigger: Trigger) -> str | None:
    if not isinstance(trigger, PullRequestTrigger) or not trigger.labels:
        return None
    # GitHub's labels ignore case.
    if {label.casefold() for label in event.labels} & {label.casefold() for label in trigger.labels}:
        return None
    return f"the pull request has none of the labels {_listed(trigger.labels)}"


def _by_path(event: CiEvent, trigger: PushTrigger | PullRequestTrigger) -> str | None:
    if event.changed is None or not event.has_changes:
        return None
    if trigger.paths and not any(matches(trigger.paths, path) for path in event.changed):
        return f"no changed file matches on.{event.name}.paths: {_listed(trigger.paths)}"
    if trigger.paths_ignore and all(matches(trigger.paths_ignore, path) for path in event.changed):
        return f"every changed file matches on.{event.name}.paths-ignore: {_listed(trigger.paths_ignore)}"
    return None


def _listed(texts: Texts) -> str:
    return ", ".join(map(shown, texts))


def tried_event(spelled: str, ref: str | None, labels: Texts, changed: Texts, cron: str | None) -> CiEvent:
    """An event from the command line. What was left out doesn't filter, but for labels."""
    name, _, action = spelled.partition(":")
    if name not in fields_of(Triggers):
        raise UsageError(
            f"--event-name: there is no event {shown(name)}.{nearest(name, fields_of(Triggers), 'events')}"
        )
    types = ACTIVITY_TYPES.get(name, [])
    if action and action not in types:
        raise UsageError(f"--event-name: {name} has no type {shown(action)}.{nearest(action, types, 'types')}")
    return CiEvent(
        name,
        action=action or None,
        ref=f"refs/heads/{ref}" if ref and not ref.startswith("refs/") else ref or None,
        labels=labels,
        cron=cron,
        changed=tuple(path.removeprefix("./") for path in changed) or None,
    )
