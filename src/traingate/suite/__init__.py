"""YAML to validated `Job`s: schema, inheritance, matrix, selection and CI events."""

from traingate.suite.events import CiEvent
from traingate.suite.loading import Suite, command_suite, find_suite, judging_job, load_suite
from traingate.suite.plan import Decision, Placement, Plan
from traingate.suite.selection import Selection

__all__ = [
    "CiEvent",
    "Decision",
    "Placement",
    "Plan",
    "Selection",
    "Suite",
    "command_suite",
    "find_suite",
    "judging_job",
    "load_suite",
]
