"""Order among things that depend on each other, for `extends` and `needs`."""

from collections.abc import Callable, Iterable


def in_order(
    names: Iterable[str], before: Callable[[str], Iterable[str]], on_cycle: Callable[[list[str]], Exception]
) -> list[str]:
    """These names and all that they depend on, each after its dependencies and otherwise in the order given."""
    done: dict[str, None] = {}
    for root in names:
        trail = {} if root in done else {root: iter(before(root))}
        while trail:
            name = next(reversed(trail))
            waiting = next((other for other in trail[name] if other not in done), None)
            if waiting is None:
                done[trail.popitem()[0]] = None
            elif waiting in trail:
                visited = list(trail)
                raise on_cycle([*visited[visited.index(waiting) :], waiting])
            else:
                trail[waiting] = iter(before(waiting))
    return list(done)


def cycle_text(cycle: list[str]) -> str:
    names = cycle if len(cycle) <= 8 else [*cycle[:4], "...", *cycle[-3:]]
    return " -> ".join(name if name.isprintable() else repr(name) for name in names)
