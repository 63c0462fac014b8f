"""JSON has no NaN, so many writers put `null` in its place."""

from traingate.model.evidence import Hits, Pattern
from traingate.readers.tracks import LINE, Track

NULL_LOSS = Pattern(
    "null loss",
    r"(?i)^(?!.*(?:val|test))(?=.*(?:step|iter|epoch)).*?(?<![\w-])(?:train[_/])?loss['\"]?[ :=]{1,3}(?:null|none)\b",
    ("null", "None"),
)


def lost_to_nulls(nulls: Hits, tracks: list[Track]) -> str:
    """The problem of a log whose loss turns null for good. A null between two losses means that none was due."""
    losses = [track.columns[LINE] for track in tracks if track.family.metric == "loss" and track.family.weight]
    if sum(map(len, losses)) < 2:
        return ""
    first, last = min(lines[0] for lines in losses), max(lines[-1] for lines in losses)
    since = next((hit.line for hit in nulls.kept if hit.line > first), 0)
    if since <= last:
        return ""
    return f"has a null loss from line {since} on, though its steps go on; some writers put that for a NaN"
