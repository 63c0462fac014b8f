"""What a test asks of its evidence. These types are also the schema of `checks:` and `metrics:`."""

from traingate.model.keys import Keys
from traingate.model.units import Count, Positive, Regex, Share


class Metric(Keys, frozen=True, kw_only=True):
    """Where to read a metric: a pattern for the log, or a key in files of the output folder."""

    pattern: Regex | None = None
    file: str | None = None
    key: str | None = None


class Bounds(Keys, frozen=True, kw_only=True):
    """Limits on a metric's median after warm-up, its last value, or its fall from start to end."""

    median_below: float | None = None
    median_above: float | None = None
    final_below: float | None = None
    final_above: float | None = None
    falls_by: Share | None = None


class LogCheck(Keys, frozen=True, kw_only=True):
    """Texts and patterns that the log must hold, and texts that it must not."""

    contains: tuple[str, ...] = ()
    matches: tuple[Regex, ...] = ()
    lacks: tuple[str, ...] = ()


class StepsCheck(Keys, frozen=True, kw_only=True):
    """How far training advanced. `first` proves a resume."""

    at_least: Positive | None = None
    first: Count | None = None
    last: Count | None = None


class OverfitCheck(Keys, frozen=True, kw_only=True):
    """The mean of three losses in a row is under `below` within `max_steps` steps."""

    below: float
    max_steps: Positive | None = None
    stop_early: bool = False


class CasesCheck(Keys, frozen=True, kw_only=True):
    """No case failed, enough passed, and few enough were skipped."""

    at_least: Positive = 1
    max_skipped: Share | None = None


class BaselineCheck(Keys, frozen=True, kw_only=True):
    """The curves and the step time agree with recorded runs."""

    file: str | None = None
    within: Share | None = None


class SameLossCheck(Keys, frozen=True, kw_only=True):
    """The loss curve equals that of another test."""

    test: str
    within: Share | None = None


class Checks(Keys, frozen=True, kw_only=True):
    """All that must hold for a test to pass."""

    # `true` is the default check. Only a number asks for the exit code as evidence; mind that 0 == False.
    exit_code: bool | int = True
    finite: bool = True
    divergence: bool = True
    evidence: bool = True
    cases: bool | CasesCheck = True
    log: LogCheck | None = None
    files: tuple[str, ...] = ()
    steps: Positive | StepsCheck | None = None
    loss: Bounds | None = None
    grad_norm: Bounds | None = None
    lr: Bounds | None = None
    step_time: Bounds | None = None
    throughput: Bounds | None = None
    device_load: Bounds | None = None
    device_memory: Bounds | None = None
    metrics: dict[str, Bounds] = {}
    overfit: OverfitCheck | None = None
    recompiles: Count | None = None
    baseline: bool | str | BaselineCheck = False
    same_loss_as: str | SameLossCheck | None = None
