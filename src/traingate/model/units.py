"""Value types that a suite file may spell in several ways. `spelling` tells the suite's loader which."""

from typing import Annotated, Literal

from msgspec import Meta

MIB = 1 << 20

Arch = Literal["cpu", "cuda", "rocm", "xpu", "hpu", "neuron", "tpu"]

Seconds = Annotated[float, Meta(gt=0, extra={"spelling": "duration"})]
Share = Annotated[float, Meta(ge=0, extra={"spelling": "share"})]
Mebibytes = Annotated[int, Meta(gt=0, extra={"spelling": "memory"})]
Regex = Annotated[str, Meta(extra={"spelling": "regex"})]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]


def duration_text(seconds: float) -> str:
    """Spell a duration as a suite file would: `250ms`, `12.3s`, `1h30m`."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return "".join(f"{amount}{unit}" for amount, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if amount)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" + "s" * (amount != 1)
