"""Turns the table of signatures into patterns for the readers, and their hits into clues."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from traingate.judge.diagnosis.signatures import BY_WORDS, SIGNATURES, Signature, Tier
from traingate.model.causes import Cause, Fault
from traingate.model.evidence import Evidence, Hit, Hits, Pattern

_WILDCARDS = {"*": ".{0,160}?", "#": r"\d{1,9}", "^": r"^\s*", "$": r"\s*$"}
_WILDCARD = re.compile(r"([*#^$])")
# Most phrases hold one of these, which keeps short the list of texts that the readers scan for.
_COMMON_WORDS = ("rror", "ailed", "emory", "illed", "not ", "nable to", "imeout", "imed out", "onnection", "ignal")


def _marker(name: str, regex: str, *keywords: str) -> Pattern:
    return Pattern(f"marker:{name}", regex, keywords)


TRACEBACK = _marker("traceback", r"(?<!Original )Traceback \(most recent call last\)", "Traceback (")
CHAINED = _marker(
    "chained", r"During handling of the above exception|above exception was the direct", "above exception"
)
_IGNORED = _marker("ignored", r"Exception ignored |--- Logging error ---|Error in atexit", "Exception ignored", "rror")
FINISHED = _marker(
    "finished",
    r"(?i:\b(?:training|fine-?tuning)(?: run| loop| job)?(?: is| has| was)?(?: successfully)?"
    r" (?:finished|completed?|done|ended)\b|\b(?:finished|completed|done|end of) (?:with )?training\b"
    r"|total training time)|train_runtime|`Trainer\.fit` stopped|\"run_stop\".{0,400}\"success\"",
    *("raining", "RAINING", "uning", "train_runtime", "Trainer.fit", "run_stop"),
)

EPOCH_HEADING = _marker("epoch", r"^\W{0,40}Epoch\W{1,3}\d{1,9} ?/ ?\d{1,9}\W{0,40}$", "Epoch")
# In torchrun's closing report, where the last is the rank that failed first.
REPORTED_RANK = _marker("reported rank", r"^\s+rank\s+: (\d{1,7}) \(local_rank", "(local_rank: ")

_EXCEPTION_ENDINGS = ("Error", "Exception", "StopIteration", "Expired", "Failed", "Failure", "NotFound", "Unsupported")
_EXCEPTION_NAME = (
    rf"[\w.]{{1,160}}(?:{'|'.join(_EXCEPTION_ENDINGS)})|Exception|StopIteration"
    r"|[\w.]{1,160}\.(?:(?:exceptions|errors|exc)\.[A-Z]\w{1,80}|[a-z]{0,8}error|timeout)"
)
_EXCEPTION = Pattern(
    "signature:exception",
    rf"(?<![\w.'\"(`=/])(?:{_EXCEPTION_NAME})(?::\s(?!\s{{0,8}}-?\d*\.\d)|:?$)",
    (*_EXCEPTION_ENDINGS, "rror", ".exc", "imeout"),
)
_EXCEPTION_SIGNATURE = Signature(Cause.CODE, Tier.ERROR, "", survivable=True)
_TRACEBACK_SIGNATURE = Signature(Cause.CODE, Tier.TRACEBACK, "")

# Source code in a traceback, and lines that report what a library tried and did without.
_HARMLESS = (
    r"^\s+(?:raise|assert|if|elif|except|return|class|def|File|#)[ (]|^>\s|NCCL INFO|this is not a failure"
    r"|Unable to register cu|pytest\.raises|xla_bridge.{0,40}Unable to initialize backend| (?:PASSED|SKIPPED|XFAIL)\b"
    r"|OOMKilled\W{1,4}false|^\++ |^#SBATCH|exit code 0\b"
    r"|failed call to cuInit: CUDA_ERROR_NO_DEVICE|ld: cannot find -l(?:aio|cufile)\b"  # start-up probes
)
# A logger that failed to upload, prose, and a metric with an unlucky name.
_CHATTER = r"^wandb: |\b(?:an?|the) \w+Error|(?<!Key)(?:Error|Failed): +\d+$"
_DYING = r"Error|Exception|StopIteration|(?i:\berror\b|fatal|panicked|out of memory|terminating|stopping|abort|exiting)"
_MAY_BE_OPTIONAL = r"command not found|^(?!.*Error).*No module named"
_LOST_STEP = r"(?i)^(?!.*\bno\b).*\b(?:at|in|on) (?:step|iter|iteration|batch) \d"
_MISTAKES = r"\b(?:Key|Name|Type|Attribute|Index|Syntax|UnboundLocal)Error"
_WARNING = (
    r"Warning[:\]]|WARNING|\bWARN\b(?<!NCCL WARN)|\bwarning:|(?:^|[\[ :])W(?:\d{3,4}| \S+:\d+\])|\bINFO\b|\bDEBUG\b"
    r"|(?:^|[\[ :])I(?:\d{4}| \S+:\d+\])|[Rr]etrying|[Ww]ill retry|[Ss]kipping|[Ff]alling back"
)


@dataclass(frozen=True)
class Clue:
    signature: Signature
    tier: Tier  # the signature's, unless the line is only a warning
    hit: Hit

    @property
    def is_error(self) -> bool:
        """An error of the process that printed it: neither a warning nor the echo of another's."""
        return self.tier in (Tier.SPECIFIC, Tier.ERROR)

    @property
    def is_mistake(self) -> bool:
        """An exception that only a program's own mistake raises."""
        return self.signature is _EXCEPTION_SIGNATURE and bool(re.search(_MISTAKES, self.hit.text))

    @property
    def is_exception(self) -> bool:
        return bool(re.search(_EXCEPTION.regex, self.hit.text))

    @property
    def is_fatal(self) -> bool:
        """Whether the line alone shows that a process died, where nothing else says that the job failed."""
        text = self.hit.text
        if self.tier in (Tier.SCHEDULER, Tier.STOPPED, Tier.EXIT, Tier.TRACEBACK):
            return True
        if self.signature.cause is Cause.NAN_LOSS and re.search(_LOST_STEP, text):
            return True  # even if it only skipped that step
        if self.tier in (Tier.HINT, Tier.ASIDE, Tier.NOISE) or re.search(_WARNING, text) or re.search(_CHATTER, text):
            return False
        deadly = self.tier is Tier.AFTERMATH or self.signature.grave or self.signature.cause is Cause.SEGFAULT
        return deadly or bool(re.search(_DYING, text))


def _pattern(index: int, signature: Signature) -> Pattern:
    phrases = [phrase.strip() for line in signature.phrases.splitlines() for phrase in line.split("|")]
    regexes, keywords = [], []
    for phrase in filter(None, phrases):
        pieces = _WILDCARD.split(phrase)
        regexes.append("".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces))
        keywords.append(next((word for word in _COMMON_WORDS if word in phrase), None) or max(pieces, key=len))
    return Pattern(f"signature:{index}", "|".join(regexes), tuple(dict.fromkeys(keywords)))


@cache
def _table() -> tuple[tuple[Pattern, Signature], ...]:
    """A line belongs to the first row that it matches."""
    rows = ((_pattern(index, signature), signature) for index, signature in enumerate(SIGNATURES))
    return (*rows, (_EXCEPTION, _EXCEPTION_SIGNATURE), (TRACEBACK, _TRACEBACK_SIGNATURE))


@cache
def patterns() -> tuple[Pattern, ...]:
    return (*(pattern for pattern, _ in _table()), CHAINED, _IGNORED, FINISHED, EPOCH_HEADING, REPORTED_RANK)


def hits_of(pattern: Pattern, evidence: Evidence) -> tuple[Hit, ...]:
    return evidence.hits.get(pattern.key, Hits()).kept


def clues_of(evidence: Evidence) -> list[Clue]:
    """One clue for each line that has a signature, in the log's order."""
    if not evidence.hits:
        return []
    by_line: dict[int, Clue] = {}
    for pattern, signature in _table():
        for hit in hits_of(pattern, evidence):
            if hit.line not in by_line and not re.search(_HARMLESS, hit.text):
                meaning = _refined(signature, hit.text)
                by_line[hit.line] = Clue(meaning, _tier(meaning, hit.text), hit)
    clues = [by_line[line] for line in sorted(by_line)]
    ignored = _ignored_lines(clues, evidence)
    return [clue for clue in clues if clue.hit.line not in ignored]


def signature_of(text: str) -> Signature:
    """The most telling signature in a text that is not part of the log."""
    found = (signature for pattern, signature in _table() if re.search(pattern.regex, text, re.MULTILINE))
    signature = _refined(next(found, _EXCEPTION_SIGNATURE), text)
    quotes_it = text.startswith(("assert ", "AssertionError: assert ")) and signature.cause.fault is not Fault.CODE
    return _EXCEPTION_SIGNATURE if quotes_it else signature


def is_aside(text: str) -> bool:
    """Whether a line is source code or a warning, which name troubles that the job may not have."""
    return bool(re.search(_HARMLESS, text) or re.search(_WARNING, text))


def by_words(text: str) -> Cause | None:
    return next((cause for cause, regex in BY_WORDS if re.search(regex, text, re.IGNORECASE)), None)


def _refined(signature: Signature, text: str) -> Signature:
    """An exception that no signature knows may still say what happened. Python's own mistakes only quote such words."""
    cause = by_words(text) if signature is _EXCEPTION_SIGNATURE and not re.search(_MISTAKES, text) else None
    return Signature(cause, Tier.ERROR, "", survivable=True) if cause else signature


def _tier(signature: Signature, text: str) -> Tier:
    if signature.cause is Cause.DEPENDENCY and re.search(f"{_WARNING}|{_MAY_BE_OPTIONAL}", text):
        return Tier.ASIDE
    if signature.tier in (Tier.SPECIFIC, Tier.ERROR) and not signature.even_as_warning and re.search(_WARNING, text):
        return Tier.HINT if signature.tier is Tier.SPECIFIC else Tier.NOISE
    return signature.tier


def _ignored_lines(clues: list[Clue], evidence: Evidence) -> set[int]:
    """Python prints the exceptions of destructors, exit handlers and log formatters, and goes on."""
    ignored: set[int] = set()
    lines = [clue.hit.line for clue in clues]
    for marker in hits_of(_IGNORED, evidence):
        ignored.add(marker.line)
        after = [clue for clue in clues[bisect_left(lines, marker.line + 1) :][:64] if clue.hit.rank == marker.rank]
        if after and after[0].tier is Tier.TRACEBACK:
            ignored.update(clue.hit.line for clue in after[:2] if clue.tier is not Tier.SCHEDULER)
    return ignored
