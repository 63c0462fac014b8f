"""Continuous integration for machine-learning training: green means it trained.

The public interface is `run`, `check`, the types of what they return, and `TraingateError`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from traingate.api import Result, Status, TestResult, TraingateError, check, run

__all__ = ["Result", "Status", "TestResult", "TraingateError", "check", "run"]


def __getattr__(name: str) -> Any:
    # Late, so that `traingate --help` doesn't import NumPy.
    if name in __all__:
        from traingate import api

        return getattr(api, name)
    raise AttributeError(f"module 'traingate' has no attribute {name!r}")
