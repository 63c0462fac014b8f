"""`log`, `files` and `cases`: what the job printed and left behind."""

import re
from collections import Counter
from functools import partial

from traingate.model.checks import CasesCheck, LogCheck
from traingate.model.evidence import Case, Evidence, Pattern
from traingate.model.job import Job
from traingate.model.units import counted
from traingate.model.verdict import CheckStatus, Finding


def log_patterns(check: LogCheck | None) -> tuple[Pattern, ...]:
    if check is None:
        return ()
    # A YAML block ends in a newline, which no line of the log holds.
    lines = {text: text.strip("\n") for text in (*check.contains, *check.lacks)}
    pattern = partial(Pattern, in_cases=True)
    texts = [pattern(f"text:{text}", re.escape(line), (line,) if line else ()) for text, line in lines.items()]
    return (*texts, *(pattern(f"regex:{regex}", regex) for regex in dict.fromkeys(check.matches)))


def log_check(check: LogCheck, evidence: Evidence) -> Finding:
    for text in check.lacks:
        if hits := evidence.hits.get(f"text:{text}"):
            line = hits.kept[0].line
            message = f"the log holds {text!r} on {counted(hits.count, 'line')}, first on line {line}; it must not"
            return Finding("log", CheckStatus.FAILED, message, line=line)
        if case := evidence.case_hits.get(f"text:{text}"):
            return Finding.of("log", False, f"{case} printed {text!r}; the log must not hold it")
    seen = evidence.hits.keys() | evidence.case_hits.keys()
    absent = [f"holds {text!r}" for text in check.contains if f"text:{text}" not in seen]
    absent += [f"matches /{regex}/" for regex in check.matches if f"regex:{regex}" not in seen]
    if absent:
        return Finding.of("log", False, f"no line of the log {' or '.join(absent)}")
    facts = [f"holds {text!r}" for text in check.contains]
    facts += [f"matches /{regex}/" for regex in check.matches] + [f"lacks {text!r}" for text in check.lacks]
    return Finding.of("log", True, f"the log {', '.join(facts) or 'was read'}")


def files_check(globs: tuple[str, ...], evidence: Evidence) -> Finding:
    for glob in globs:
        matches = evidence.files.get(glob)
        if matches is None:
            return Finding.missing("files", f"there is no output folder in which to look for {glob}")
        if not matches.filled:
            found = f"only {counted(matches.empty, 'empty file')}" if matches.empty else "no file"
            return Finding.of("files", False, f"{glob} matches {found} in the output folder")
    found = ", ".join(f"{glob} matches {counted(evidence.files[glob].filled, 'file')}" for glob in globs)
    return Finding.of("files", True, found)


def broken_cases(evidence: Evidence) -> list[Case]:
    return [case for case in evidence.cases or () if case.status in ("failed", "error")]


def cases_check(job: Job, evidence: Evidence) -> Finding | None:
    check = job.checks.cases
    if check is False or (check is True and evidence.cases is None and job.pytest is None):
        return None
    if evidence.cases is None:
        why = "pytest ended before it wrote its report" if job.pytest else "no JUnit file or report log was found"
        return Finding.missing("cases", f"there are no cases: {why}")
    if broken := broken_cases(evidence):
        first, more = broken[0], f" and {len(broken) - 1} more" if len(broken) > 1 else ""
        tally = f"{len(broken)} of {counted(len(evidence.cases), 'case')} failed"
        return Finding.of("cases", False, f"{tally}: {first.name}{_note(first)}{more}")
    if not evidence.cases_complete:
        return Finding.missing("cases", f"the report is cut off after {counted(len(evidence.cases), 'case')}")
    return _enough(CasesCheck() if check is True else check, evidence.cases)


def _enough(check: CasesCheck, cases: tuple[Case, ...]) -> Finding:
    if not cases:
        return Finding.missing("cases", "no case was collected")
    counts = Counter(case.status for case in cases)
    passed, skipped = counts["passed"], counts["skipped"]
    if not passed:
        return Finding.missing("cases", f"no case passed: {skipped} of {len(cases)} skipped{_note(cases[0])}")
    fact = f"{counted(passed, 'case')} passed" + (f", {skipped} skipped" if skipped else "")
    if passed < check.at_least:
        return Finding.of("cases", False, f"{fact}; at least {check.at_least} must pass")
    if check.max_skipped is not None and skipped / len(cases) > check.max_skipped:
        limit = f"at most {check.max_skipped * 100:g}% may be skipped"
        return Finding.of("cases", False, f"{fact} ({skipped / len(cases):.0%}); {limit}")
    return Finding.of("cases", True, fact)


def _note(case: Case) -> str:
    first_line = case.message.strip().partition("\n")[0][:160]
    return f" ({first_line})" if first_line else ""
