"""Makes up the benchmarks' data sets, in the folder that is given. A real suite would download them here."""

import sys
from pathlib import Path

import numpy as np

SAMPLES = 4096


def main(folder: Path) -> None:
    random = np.random.default_rng(0)

    points = random.normal(size=(SAMPLES, 32))
    np.savez(folder / "points.npz", inputs=points, targets=(points @ random.normal(size=(32, 8))).argmax(axis=1))

    pairs = random.integers(64, size=(SAMPLES, 2))
    users, items = random.normal(size=(2, 64, 4))
    np.savez(folder / "ratings.npz", inputs=pairs, targets=(users[pairs[:, 0]] * items[pairs[:, 1]]).sum(axis=1))

    sequences = random.integers(8, size=(SAMPLES, 6))
    np.savez(folder / "sequences.npz", inputs=sequences, targets=sequences[:, -2])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
