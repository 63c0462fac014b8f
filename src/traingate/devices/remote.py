"""Ask vendors' tools from inside a job, wherever it runs, with nothing there but bash.

The bash prints each answer as a report: lines of `TAG TEXT+` and a last one of `TAG TEXT.`.
"""

from collections import defaultdict
from collections.abc import Iterable

from traingate.devices.discovery import TOOL_FOLDERS, TOOL_TIMEOUT_S
from traingate.devices.vendor import Sampler, Vendor

# The launch script cuts a line at 900 characters. Runs of spaces are squeezed, and a tab stands for a line's end.
_FUNCTIONS = f"""\
PATH=$PATH:{TOOL_FOLDERS}
tg_say() {{
  local LC_ALL=C tag=$1 text=$2 IFS=' '
  set -f; set -- $text; text="$*"
  IFS=$'\\n'; set -- $text; IFS=$'\\t'; text="$*"; set +f
  while [[ ${{#text}} -gt 800 ]]; do printf '%s %s+\\n' "$tag" "${{text:0:800}}"; text=${{text:800}}; done
  printf '%s %s.\\n' "$tag" "$text"
}}
tg_patience=; ! command -v timeout >/dev/null || tg_patience='timeout -s KILL {TOOL_TIMEOUT_S:g}'
tg_ask() {{ local text; text=$($tg_patience "${{@:2}}") && tg_say "$1" "$text"; }}
"""
_LONGEST_REPORT = 2000  # in pieces


def script(*commands: str) -> str:
    """One script of the commands that aren't empty, or nothing."""
    body = "\n".join(filter(None, commands))
    return body and _FUNCTIONS + body


def listing_commands(vendors: Iterable[Vendor]) -> str:
    """Reports `list:ARCH:N` and `details:ARCH:N` for the first lister N that works, and `set:NAME` for variables."""
    lines = []
    for vendor in vendors:
        attempts = [
            f"{{ tg_ask list:{vendor.arch}:{number} {lister.command}"
            + (f" && {{ tg_ask details:{vendor.arch}:{number} {lister.details}; :; }}" if lister.details else "")
            + "; }"
            for number, lister in enumerate(vendor.listers)
        ]
        lines.append(" || ".join(attempts))
        lines += [f'[[ -z ${{{name}+set}} ]] || tg_say set:{name} "${name}"' for name in vendor.variables]
    return "\n".join(lines)


def sampling_commands(vendors: Iterable[Vendor]) -> str:
    """Reports `sample:ARCH:N` for ever, from the first sampler N that is installed and works."""
    return "\n".join(
        _sampling(f"sample:{vendor.arch}:{number}", sampler)
        for vendor in vendors
        for number, sampler in enumerate(vendor.samplers)
    )


def _sampling(tag: str, sampler: Sampler) -> str:
    if sampler.interval_s is None:
        return f'{sampler.command} | while IFS= read -r tg_line; do tg_say {tag} "$tg_line"; done'
    # A tool that has answered once is asked again after a failure. One that fails three times at first is given up.
    once = f"tg_ask {tag} {sampler.command}"
    return (
        f"! command -v {sampler.program} >/dev/null || for tg_try in 1 2 3; do\n"
        f"  {once} && while sleep {sampler.interval_s}; do {once}; done; sleep {sampler.interval_s}\n"
        "done"
    )


class Reports:
    """Puts one node's reports together again."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = defaultdict(list)

    def feed(self, line: str) -> tuple[str, str] | None:
        """The tag and the text of the report that this line completes."""
        tag, _, piece = line.rstrip("\r\n").partition(" ")
        pieces = self._pieces[tag]
        if len(pieces) < _LONGEST_REPORT:
            pieces.append(piece[:-1])
        if piece.endswith("+"):
            return None
        return tag, "".join(self._pieces.pop(tag)).replace("\t", "\n")
