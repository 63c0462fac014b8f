"""Benchmarks whose gradients are written out, for the environment that has only NumPy."""

import numpy as np
from harness import Array, Benchmark, Weights, main


def mlp(weights: Weights, points: Array, classes: Array) -> tuple[float, Weights]:
    hidden = np.tanh(points @ weights["hidden"])
    logits = hidden @ weights["head"]
    log_odds = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    wanted = np.eye(logits.shape[1])[classes]
    error = (np.exp(log_odds) - wanted) / len(points)
    gradients = {"head": hidden.T @ error, "hidden": points.T @ (error @ weights["head"].T * (1 - hidden**2))}
    return -(log_odds * wanted).sum() / len(points), gradients


def recommender(weights: Weights, pairs: Array, ratings: Array) -> tuple[float, Weights]:
    """Matrix factorisation: a rating is the product of a user's and an item's vector."""
    users, items = weights["users"][pairs[:, 0]], weights["items"][pairs[:, 1]]
    error = (users * items).sum(axis=1) - ratings
    slope = 2 * error[:, None] / len(pairs)
    gradients = {name: np.zeros_like(table) for name, table in weights.items()}
    np.add.at(gradients["users"], pairs[:, 0], slope * items)
    np.add.at(gradients["items"], pairs[:, 1], slope * users)
    return (error**2).mean(), gradients


BENCHMARKS = {
    "mlp": Benchmark("points", {"hidden": (32, 64), "head": (64, 8)}, mlp, learning_rate=0.3),
    "recommender": Benchmark("ratings", {"users": (64, 8), "items": (64, 8)}, recommender, learning_rate=1.0),
}

if __name__ == "__main__":
    main(BENCHMARKS)
