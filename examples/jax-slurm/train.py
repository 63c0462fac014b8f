"""Trains the encoder on one device, data parallel or model parallel."""

import argparse
import os
import time
from typing import get_args

import jax
from encoder import Layout, Weights, batch, loss_of, mesh_of, new_weights

LEARNING_RATE = 0.2


def update(weights: Weights, tokens: jax.Array, answers: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, answers)
    return {name: weights[name] - LEARNING_RATE * gradients[name] for name in weights}, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=get_args(Layout), default="single")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    seed = int(os.environ.get("TRAINGATE_SEED", "0"))

    mesh = mesh_of(arguments.layout)
    weights = new_weights(mesh, seed)
    # Left to choose, the compiler may hand the weights back split another way, and then compiles the step again.
    train_step = jax.jit(update, out_shardings=({name: weight.sharding for name, weight in weights.items()}, None))
    for step in range(1, arguments.steps + 1):
        began = time.perf_counter()
        weights, loss = train_step(weights, *batch(mesh, seed, step))
        print(f"step {step} | loss {float(loss):.6f} | step_time {time.perf_counter() - began:.4f}")
    print(f"Trained on {len(weights['up'].devices())} devices")


if __name__ == "__main__":
    main()
