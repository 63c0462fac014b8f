"""A second `install` and `prepare` have nothing to do, and must take under a second."""

import sys
import tempfile
from pathlib import Path

from measure import TRAINGATE, least_of, measure, report

from tests.support.wheels import only_from, stocked_index

SUITE = """
environments:
  ml: {requirements: requirements.in}
tests:
  train:
    matrix: {size: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
    environment: ml
    prepare: {run: alpha > "$TRAINGATE_DATA/corpus", inputs: [requirements.in]}
    run: alpha
"""


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        env = only_from(stocked_index(root / "index"), root / "uv")
        (root / "requirements.in").write_text("alpha")
        (root / "traingate.yaml").write_text(SUITE)
        measure([TRAINGATE, "prepare"], root, env)
        idle, install, prepare = least_of(
            5, *(lambda word=word: measure([TRAINGATE, word], root, env) for word in ("--help", "install", "prepare"))
        )
    print(f"A second install costs {install.cpu_s / idle.cpu_s:.2g} times the CPU of --help")
    return all([report("second install, CPU", install.cpu_s, 1, 1), report("second prepare, CPU", prepare.cpu_s, 1, 1)])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
