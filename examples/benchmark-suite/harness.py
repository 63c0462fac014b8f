"""Trains a model by SGD and prints its loss and rate, until traingate has seen enough and ends it."""

import argparse
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = dict[str, Array]

BATCH = 128
STEPS_PER_OBSERVATION = 5


@dataclass(frozen=True)
class Benchmark:
    data: str
    shapes: Mapping[str, tuple[int, ...]]
    loss_and_gradients: Callable[[Weights, Array, Array], tuple[float, Weights]]
    learning_rate: float


def main(benchmarks: Mapping[str, Benchmark]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=benchmarks)
    parser.add_argument("--observations", type=int, default=100_000)
    arguments = parser.parse_args()
    train(benchmarks[arguments.model], arguments.observations)


def train(benchmark: Benchmark, observations: int) -> None:
    random = np.random.default_rng([int(os.environ.get(f"TRAINGATE_{name}", "0")) for name in ("SEED", "COPY")])
    with np.load(Path(os.environ["TRAINGATE_DATA"], f"{benchmark.data}.npz")) as data:
        inputs, targets = data["inputs"], data["targets"]
    weights = {name: random.normal(scale=0.2, size=shape) for name, shape in benchmark.shapes.items()}

    for observation in range(1, observations + 1):
        started = time.perf_counter()
        for rows in random.integers(len(inputs), size=(STEPS_PER_OBSERVATION, BATCH)):
            loss, gradients = benchmark.loss_and_gradients(weights, inputs[rows], targets[rows])
            for name, gradient in gradients.items():
                weights[name] -= benchmark.learning_rate * gradient
        rate = STEPS_PER_OBSERVATION * BATCH / (time.perf_counter() - started)
        print(f"step {observation * STEPS_PER_OBSERVATION} | loss {loss:.4g} | {rate:.1f} samples/s")
