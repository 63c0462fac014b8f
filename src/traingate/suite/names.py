"""Finding tests by name, and linking each to those that it needs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from traingate.model.errors import UsageError
from traingate.suite.entries import Entry
from traingate.suite.expressions import Scope, Unknown
from traingate.suite.graph import cycle_text, in_order
from traingate.suite.nodes import Node, nearest, shown

Labels = Mapping[str, str]


class Names:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self._families: dict[str, list[Entry]] = defaultdict(list)
        self._with_value: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
        for entry in entries.values():
            self._families[entry.family].append(entry)
            for key, label in entry.leg.labels.items():
                self._with_value[entry.family, key, label].append(entry)
        self._by_values: dict[
            tuple[str, frozenset[str]], dict[tuple[str, ...], dict[tuple[str, ...], list[Entry]]]
        ] = {}

    def find(self, name: str) -> list[Entry]:
        """A whole name, all legs of a matrix, or those with some values: `llama/fsdp=4`."""
        if name in self.entries:
            return [self.entries[name]]
        if name in self._families:
            return self._families[name]
        family, given = self._split(name)
        fewest = min((self._with_value.get((family, *pair), []) for pair in given.items()), key=len, default=[])
        return [entry for entry in fewest if given.items() <= entry.leg.labels.items()]

    def match(self, pattern: str) -> list[Entry]:
        """Likewise, where `*` and `?` match."""
        if found := self.find(pattern):
            return found
        # Each piece is matched once, at its first place, so that many stars cause no backtracking.
        first, *rest = (re.escape(piece).replace(r"\?", ".") for piece in pattern.split("*"))
        middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
        regex = re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)
        return [
            entry for entry in self.entries.values() if regex.fullmatch(entry.name) or regex.fullmatch(entry.family)
        ]

    def suggest(self, name: str, also: Iterable[str] = ()) -> str:
        if name.startswith("_"):
            return " A name that starts with an underscore is a template, which never runs."
        family = self._split(name)[0]
        choices = [leg.name for leg in self._families[family]] if family in self._families else self._families
        return nearest(name, [*choices, *also], "choices")

    def agreeing(self, name: str, labels: Labels) -> list[Entry]:
        """Of the legs that `name` finds, those whose other values agree with these."""
        if name in self.entries:
            return [self.entries[name]]
        keys = frozenset(labels.keys() - (() if name in self._families else self._split(name)[1].keys()))
        if (name, keys) not in self._by_values:
            index = self._by_values[name, keys] = {}
            for entry in self.find(name):
                shared = tuple(key for key in entry.leg.labels if key in keys)
                index.setdefault(shared, {}).setdefault(tuple(entry.leg.labels[key] for key in shared), []).append(
                    entry
                )
        groups = self._by_values[name, keys].items()
        return [entry for shared, legs in groups for entry in legs.get(tuple(labels[key] for key in shared), ())]

    def _split(self, name: str) -> tuple[str, dict[str, str]]:
        family, _, first = name.partition("=")[0].rpartition("/")
        pairs = (pair.partition("=") for pair in name[len(family) + 1 :].split(","))
        return (family, {key: value for key, _, value in pairs}) if first else ("", {})


def link(names: Names, scope: Scope) -> list[Entry]:
    """Give `needs` and `same_loss_as` whole names. Return every test, each after those that it needs."""
    for entry in names.entries.values():
        needed = []
        for name in entry.needs:
            needed += _resolve(name, entry, entry.node.entries["needs"], "needs", names, scope)
        if twin := _twin_node(entry, scope):
            found = _resolve(twin.text, entry, twin, "checks.same_loss_as", names, scope)
            if len(found) > 1:
                raise twin.error(
                    f"{entry.path}.checks.same_loss_as: {shown(twin.text)} is {len(found)} tests. "
                    f"Name one, such as {shown(found[0])}."
                )
            entry.twin = found[0] if found else None
            needed += found
        entry.needs = tuple(dict.fromkeys(needed))

    def cycle(links: list[str]) -> UsageError:
        test = names.entries[links[0]].node
        at = test.entries.get("needs") or test.entries["checks"]
        return at.error(f"`needs` goes in a cycle: {cycle_text(links)}. Remove one of these links.")

    return [names.entries[name] for name in in_order(names.entries, lambda name: names.entries[name].needs, cycle)]


def _twin_node(entry: Entry, scope: Scope) -> Node | None:
    checks = entry.node.entries.get("checks")
    if checks and checks.is_scalar:
        checks = entry.within(scope).fill(checks)
    node = checks and checks.entries.get("same_loss_as")
    node = node and entry.within(scope).fill(node)
    node = node and node.entries.get("test", node)
    if isinstance(node, Unknown):
        raise node.error(
            f"{entry.path}.checks.same_loss_as can fill in only ${{{{ matrix.NAME }}}} in its test's name."
        )
    return None if node is None or node.is_null else node


def _resolve(name: str, entry: Entry, at: Node, key: str, names: Names, scope: Scope) -> list[str]:
    found = names.agreeing(name, entry.leg.labels)
    scope.budget.spend(len(found), at)
    if not found and not names.find(name):
        raise at.error(f"{entry.path}.{key}: there is no test {shown(name)}.{names.suggest(name)}")
    if not found:
        raise at.error(
            f"{entry.path}.{key}: no leg of {shown(name)} has the values of {shown(entry.name)}. "
            f"Give both the same matrix, or name one leg, such as {shown(names.find(name)[0].name)}."
        )
    # A matrix may name one of its own legs as the reference for the others.
    is_reference = found == [entry] and name != entry.family and len(names.find(entry.family)) > 1
    return [] if is_reference else [other.name for other in found]
