"""A small next-token model in JAX, on one device or on a mesh of data by model.

BUG plants a fault that exits 0 with a falling loss: same-shard, forget-optimizer or ignore-checkpoint.
"""

import argparse
import os

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BUG = os.environ.get("BUG", "")
SEED = int(os.environ.get("TRAINGATE_SEED", "0"))
VOCABULARY, WIDTH, BATCH, LENGTH = 32, 32, 16, 8
# Each weight's shape, and how it lies on the mesh.
WEIGHTS = {
    "embed": ((VOCABULARY, WIDTH), PartitionSpec()),
    "up": ((WIDTH, 4 * WIDTH), PartitionSpec(None, "model")),
    "down": ((4 * WIDTH, WIDTH), PartitionSpec("model", None)),
    "head": ((WIDTH, VOCABULARY), PartitionSpec()),
}
OPTIMIZER = optax.adam(1e-2)


def batch(step, shards):
    """It depends only on the step, so every mesh and every resumed run sees the same one."""
    random = np.random.default_rng([SEED, step])
    tokens = random.integers(VOCABULARY, size=(BATCH, LENGTH))
    parts = tokens, (3 * tokens + random.integers(3, size=tokens.shape)) % VOCABULARY
    return [np.tile(part[: BATCH // shards], (shards, 1)) for part in parts] if BUG == "same-shard" else parts


def loss_of(weights, tokens, targets):
    hidden = jax.nn.one_hot(tokens, VOCABULARY) @ weights["embed"]
    logits = (hidden + jax.nn.gelu(hidden @ weights["up"]) @ weights["down"]) @ weights["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


@jax.jit
def update(weights, state, tokens, targets):
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, targets)
    changes, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, changes), state, loss


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mesh", default="1x1")
    parser.add_argument("--last-step", type=int, default=20)
    parser.add_argument("--save")
    parser.add_argument("--resume")
    args = parser.parse_args()

    data, model = map(int, args.mesh.split("x"))
    mesh = Mesh(np.array(jax.devices()[: data * model]).reshape(data, model), ("data", "model"))
    random = np.random.default_rng(SEED)
    weights = {name: random.normal(0, shape[0] ** -0.5, shape).astype("f4") for name, (shape, _) in WEIGHTS.items()}
    state, done = OPTIMIZER.init(weights), 0
    if args.resume and BUG != "ignore-checkpoint":
        layout = jax.tree.structure((weights, state, done))
        weights, saved_state, done = jax.tree.unflatten(layout, np.load(args.resume).values())
        state = state if BUG == "forget-optimizer" else saved_state
    weights = {name: jax.device_put(weights[name], NamedSharding(mesh, spec)) for name, (_, spec) in WEIGHTS.items()}

    for step in range(int(done) + 1, args.last_step + 1):
        tokens, targets = jax.device_put(batch(step, data), NamedSharding(mesh, PartitionSpec("data")))
        weights, state, loss = update(weights, state, tokens, targets)
        print(f"step {step} | loss {loss:.6f}")
    print(f"Trained on {len(weights['up'].devices())} devices")
    if args.save:
        np.savez(args.save, *jax.tree.leaves((weights, state, step)))


if __name__ == "__main__":
    main()
