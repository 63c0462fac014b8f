"""Loading a suite is linear, and one past the limits is refused within 2 s."""

import sys
import tempfile
from pathlib import Path

from measure import TRAINGATE, least_of, measure, report

REFUSAL_S = 2.0


def plain(count: int) -> str:
    return "tests:\n" + "".join(f"  t{n}:\n    run: echo loss 1\n    checks: {{steps: 1}}\n" for n in range(count))


def with_matrix(axes: int, values: int, run: str = "x") -> str:
    matrix = ", ".join(f"k{n}: {list(range(values))}" for n in range(axes))
    return f"tests:\n  a:\n    run: {run}\n    matrix: {{{matrix}}}\n"


PAST_THE_LIMITS = {
    "2 MiB": plain(1) + "#" * (2 << 20),
    "10,001 tests": plain(10_001),
    "a matrix of 10^30": with_matrix(30, 10),
    "8 million expressions": with_matrix(1, 400, "${{matrix.k0}}" * 20_000),
    "an alias bomb": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(45)),
    "500,000 levels": "a: " + "[" * 500_000,
    "340,000 lists": "a: [" + "[]," * 340_000 + "]",
}


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in (200, 2000):
            (folder / f"{count}.yaml").write_text(plain(count))
        listing = [TRAINGATE, "list", "--json", "-f"]
        few, many = least_of(3, *(lambda n=n: measure([*listing, f"{n}.yaml"], folder) for n in (200, 2000)))
        met = [report("CPU time of `list`, 2,000 tests against 200", many.cpu_s, few.cpu_s, 10)]
        for what, text in PAST_THE_LIMITS.items():
            (folder / "traingate.yaml").write_text(text)
            refusal = measure(["sh", "-c", '"$0" list; test $? = 2', TRAINGATE], folder)
            met.append(report(f"CPU time to refuse {what}", refusal.cpu_s, REFUSAL_S, 1))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
