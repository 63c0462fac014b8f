"""A CI event, and reading one from GitHub's variables, its payload and git."""

import json
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from traingate.model.errors import UsageError

_GIT_TIMEOUT_S = 120


@dataclass(frozen=True)
class CiEvent:
    name: str
    action: str | None = None
    ref: str | None = None  # what was pushed, or the branch to merge into: `refs/heads/main`
    labels: tuple[str, ...] = ()
    cron: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)
    deleted: bool = False  # a push that deleted its ref
    changed: tuple[str, ...] | None = None  # paths from the repository's root; None where they are not known
    why_unknown: str = "none were given"

    @property
    def is_tag(self) -> bool:
        return self.ref is not None and self.ref.startswith("refs/tags/")

    @property
    def short_ref(self) -> str:
        return re.sub("^refs/(heads|tags)/", "", self.ref or "")

    @property
    def has_changes(self) -> bool:
        """Whether path filters apply. GitHub doesn't evaluate them for a tag."""
        return self.name in ("push", "pull_request", "pull_request_target", "merge_group") and not self.is_tag


class _Payload:
    def __init__(self, path: str, event: str) -> None:
        self._what = f"{path} (GITHUB_EVENT_PATH) is not the payload of a {event} event"
        try:
            self._data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise UsageError(
                f"{path} (GITHUB_EVENT_PATH) can't be read: {error.strerror}. Check the variable."
            ) from None
        except (ValueError, RecursionError) as error:
            raise self.malformed(f"it is not JSON ({error})") from None
        if not isinstance(self._data, dict):
            raise self.malformed("it is not a JSON object")

    def malformed(self, why: str) -> UsageError:
        return UsageError(f"{self._what}: {why}. To try an event without a payload, use --event-name.")

    def get(self, path: str, kind: type) -> Any:
        value = self._data
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not isinstance(value, kind):
            raise self.malformed(f"{path} has the wrong type")
        return value

    def text(self, path: str) -> str:
        if value := self.get(path, str):
            return str(value)
        raise self.malformed(f"it has no {path}")


def github_event(environ: Mapping[str, str], root: Path) -> CiEvent:
    for variable in ("GITHUB_EVENT_NAME", "GITHUB_EVENT_PATH"):
        if not environ.get(variable):
            raise UsageError(f"--event needs {variable}, which GitHub Actions sets. To try an event, use --event-name.")
    name = environ["GITHUB_EVENT_NAME"]
    payload = _Payload(environ["GITHUB_EVENT_PATH"], name)
    event = CiEvent(name, action=payload.get("action", str) or None, cron=payload.get("schedule", str))
    if name == "push":
        return _push(event, payload, environ.get("GITHUB_REF", ""), root)
    if name in ("pull_request", "pull_request_target"):
        event = replace(event, ref=f"refs/heads/{payload.text('pull_request.base.ref')}", labels=_labels(payload))
        base, head = (payload.get(f"pull_request.{side}.sha", str) for side in ("base", "head"))
        return _with_changes(event, base, "...", head, root)
    if name == "merge_group":
        base, head = (payload.get(f"merge_group.{side}_sha", str) for side in ("base", "head"))
        return _with_changes(replace(event, ref=payload.text("merge_group.base_ref")), base, "...", head, root)
    if name == "release":
        return replace(event, action=payload.text("action"))
    inputs = (payload.get("inputs", dict) or {}) if name == "workflow_dispatch" else {}
    spelled = {key: value if isinstance(value, str) else json.dumps(value) for key, value in inputs.items()}
    if any(re.search("[\0\ud800-\udfff]", text) for text in spelled.values()):
        raise payload.malformed("an input holds a character that no variable can")
    return replace(event, inputs={key: text for key, text in spelled.items() if inputs[key] is not None})


def _labels(payload: _Payload) -> tuple[str, ...]:
    labels = payload.get("pull_request.labels", list) or []
    if not all(isinstance(label, dict) and isinstance(label.get("name"), str) for label in labels):
        raise payload.malformed("a label has no name")
    return tuple(label["name"] for label in labels)


def _push(event: CiEvent, payload: _Payload, github_ref: str, root: Path) -> CiEvent:
    ref = payload.get("ref", str) or github_ref
    if not re.match("refs/(heads|tags)/.", ref):
        raise payload.malformed("neither it nor GITHUB_REF names a branch or a tag")
    event = replace(event, ref=ref, deleted=bool(payload.get("deleted", bool)))
    before = payload.get("before", str)
    if event.is_tag or event.deleted:
        return event
    if before and not before.strip("0"):
        # For a new branch, GitHub compares with the parent of the first commit that was pushed.
        commits = payload.get("commits", list)
        first = commits[0].get("id") if commits and isinstance(commits[0], dict) else None
        if not isinstance(first, str):
            return replace(event, why_unknown="the branch is new")
        before = f"{first}^"
    return _with_changes(event, before, "..", payload.get("after", str), root)


def _with_changes(event: CiEvent, base: str | None, dots: str, head: str | None, root: Path) -> CiEvent:
    # Only hexadecimal ids reach git, so that nothing in a payload can be taken for an option.
    if not base or not all(re.fullmatch(r"[0-9a-f]{7,64}\^?", commit) for commit in (base, head) if commit):
        return replace(event, why_unknown="the payload doesn't name the commits to compare")
    # A renamed file counts under both of its names.
    command = [
        "git",
        "diff",
        "--name-only",
        "--no-renames",
        "--no-relative",
        "-z",
        f"{base}{dots}{head or 'HEAD'}",
        "--",
    ]
    try:
        diff = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return replace(event, why_unknown="git is missing or gave no answer")
    if diff.returncode != 0:
        said = diff.stderr.decode(errors="replace").strip().partition("\n")[0]
        return replace(event, why_unknown=f"git said {said!r}; a shallow clone needs `fetch-depth: 0`")
    return replace(event, changed=tuple(diff.stdout.decode(errors="replace").split("\0")[:-1]))
