"""Trains a small classifier with JAX and Optax."""

import argparse
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

FEATURES, HIDDEN, CLASSES, BATCH = 16, 64, 4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--bug", choices=["none", "dropped-update", "ragged-batch"], default="none")
    arguments = parser.parse_args()
    random = np.random.default_rng(int(os.environ.get("TRAINGATE_SEED", "0")))

    teacher = random.normal(size=(FEATURES, CLASSES))
    shapes = {"hidden": (FEATURES, HIDDEN), "out": (HIDDEN, CLASSES)}
    params = {name: jnp.asarray(random.normal(size=shape) * 0.1, jnp.float32) for name, shape in shapes.items()}
    optimizer = optax.adam(1e-2)
    state = optimizer.init(params)

    def loss_of(params, inputs, labels):
        logits = jax.nn.relu(inputs @ params["hidden"]) @ params["out"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def train_step(params, state, inputs, labels):
        loss, grads = jax.value_and_grad(loss_of)(params, inputs, labels)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    for step in range(1, arguments.steps + 1):
        # An epoch's last batch is short unless it is padded or dropped, and each new shape compiles again.
        size = BATCH - step // 20 if arguments.bug == "ragged-batch" and step % 20 == 0 else BATCH
        inputs = random.normal(size=(size, FEATURES)).astype(np.float32)
        began = time.perf_counter()
        updated, state, loss = train_step(params, state, inputs, (inputs @ teacher).argmax(axis=1))
        # JAX changes nothing in place, so it is easy to forget to keep the new parameters.
        if arguments.bug != "dropped-update":
            params = updated
        print(f"step {step} | loss {float(loss):.4f} | step_time {time.perf_counter() - began:.6f} s")


if __name__ == "__main__":
    main()
