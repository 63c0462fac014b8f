"""Which tests were asked for, and why the others were not."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from traingate.model.errors import UsageError
from traingate.suite.calls import Call, call_of
from traingate.suite.entries import Entry
from traingate.suite.events import CiEvent
from traingate.suite.filters import matches
from traingate.suite.keys import Texts, Triggers
from traingate.suite.names import Names
from traingate.suite.nodes import shown
from traingate.suite.tags import TagExpression


@dataclass(frozen=True)
class Selection:
    """A test is asked for when it satisfies all that is given."""

    names: Sequence[str] = ()
    marks: str | None = None
    exclude: Sequence[str] = ()  # names or tags; each may hold several, with commas between
    event: CiEvent | None = None


@dataclass
class Choice:
    asked: dict[str, str]  # each with the reason
    refused: dict[str, str] = field(default_factory=dict)
    excluded: set[str] = field(default_factory=set)
    no_tests_called_for: str | None = None
    notes: list[str] = field(default_factory=list)

    def refuse(self, name: str, reason: str) -> None:
        if self.asked.pop(name, None) is not None:
            self.refused[name] = reason

    def narrow(self, name: str, holds: bool, because: str, unless: str) -> None:
        if not holds:
            self.refuse(name, unless)
        elif name in self.asked:
            self.asked[name] = f"{self.asked[name]}; {because}" if self.asked[name] else because


def choose(selection: Selection, names: Names, triggers: Triggers | None) -> Choice:
    entries = names.entries
    tags = {tag for entry in entries.values() for tag in entry.tags}
    choice = Choice(dict.fromkeys(entries, ""))
    if selection.names:
        named = {entry.name for pattern in selection.names for entry in _named(pattern, names, tags)}
        for name in entries:
            choice.narrow(name, name in named, "named", "not named")
    if selection.marks and selection.marks.strip():
        marks = TagExpression(selection.marks, lambda message: UsageError(f"-m: {message}"))
        marks.check(tags)
        _by_tags(choice, marks, f"-m {shown(selection.marks)}", names)
    for word in _words(selection.exclude, names):
        for entry in _excluded(word, names, tags):
            choice.refuse(entry.name, f"excluded by {shown(word)}")
            choice.excluded.add(entry.name)
    if selection.event:
        _by_event(choice, selection.event, call_of(selection.event, triggers), names)
    return choice


def _named(pattern: str, names: Names, tags: set[str]) -> list[Entry]:
    if found := names.match(pattern):
        return found
    remedy = f" It is a tag: use -m {shown(pattern)}." if pattern in tags else names.suggest(pattern)
    raise UsageError(f"The suite has no test {shown(pattern)}.{remedy}")


def _excluded(word: str, names: Names, tags: set[str]) -> list[Entry]:
    if found := names.match(word) + [entry for entry in names.entries.values() if word in entry.tags]:
        return found
    raise UsageError(f"--exclude: the suite has no test or tag {shown(word)}.{names.suggest(word, sorted(tags))}")


def _words(exclude: Sequence[str], names: Names) -> list[str]:
    """Split at commas, but for those inside a name, such as `llama/fsdp=4,tp=2`."""
    parts, words = ",".join(exclude).split(","), []
    while parts:
        count = next((n for n in range(len(parts), 1, -1) if names.find(",".join(parts[:n]).strip())), 1)
        words.append(",".join(parts[:count]).strip())
        del parts[:count]
    return [word for word in words if word]


def _by_tags(choice: Choice, expression: TagExpression, what: str, names: Names) -> None:
    for name in list(choice.asked):
        choice.narrow(name, expression.matches(names.entries[name].tags), f"matches {what}", f"doesn't match {what}")


def _by_event(choice: Choice, event: CiEvent, call: Call, names: Names) -> None:
    """A selection that was empty before the event was consulted is the user's mistake, and must not exit 0."""
    had_tests = bool(choice.asked)
    for name in list(choice.asked):
        choice.narrow(name, not call.refusal, f"{event.name} calls for tests", call.refusal or "")
    if call.select:
        _by_tags(choice, TagExpression(call.select, UsageError), f"the event's select {shown(call.select)}", names)
    choice.notes += [call.note] if call.note else []
    if event.has_changes:
        _by_changes(choice, event, call, names)
    if had_tests and not choice.asked:
        choice.no_tests_called_for = call.refusal or "the event's `select` and the tests' `paths` leave no test"


def _by_changes(choice: Choice, event: CiEvent, call: Call, names: Names) -> None:
    concerned = [names.entries[name] for name in choice.asked if call.by_path or names.entries[name].paths]
    if event.changed is None:
        for entry in concerned:
            choice.narrow(entry.name, True, f"the changed files are unknown ({event.why_unknown})", "")
        if concerned:
            choice.notes.append(f"The changed files are unknown ({event.why_unknown}), so `paths` leaves no test out.")
        return
    hits: dict[Texts, str | None] = {}
    for entry in concerned:
        if entry.paths:
            if entry.paths not in hits:
                hits[entry.paths] = next((path for path in event.changed if matches(entry.paths, path)), None)
            hit = hits[entry.paths]
            choice.narrow(
                entry.name, hit is not None, f"{shown(hit or '')} changed", "no changed file matches its `paths`"
            )
