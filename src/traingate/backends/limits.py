"""The two waits that a user can change with a variable."""

import os
from dataclasses import dataclass

from traingate.model.errors import UsageError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: float

    def seconds(self) -> float:
        text = os.environ.get(self.variable, "").strip()
        if not text.removesuffix("s").replace(".", "", 1).isdecimal():
            if text:
                raise UsageError(f"{self.variable} is {text!r}; give a number of seconds, such as {self.default:g}.")
            return self.default
        return float(text.removesuffix("s"))


RECONNECT = Limit("TRAINGATE_RECONNECT_TIMEOUT", 300)
# Longer than RECONNECT, so that a runner which is still trying is not taken for dead.
ORPHAN = Limit("TRAINGATE_ORPHAN_AFTER", 600)
