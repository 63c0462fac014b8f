"""Benchmarks that Autograd differentiates. Both learn to recall a sequence's last token but one."""

import autograd.numpy as np
from autograd import value_and_grad
from harness import Array, Benchmark, Weights, main

TOKENS, LENGTH, WIDTH = 8, 6, 16


def softmax(scores: Array) -> Array:
    odds = np.exp(scores - np.max(scores, axis=1, keepdims=True))
    shares: Array = odds / np.sum(odds, axis=1, keepdims=True)
    return shares


def cross_entropy(logits: Array, targets: Array) -> float:
    loss: float = -np.mean(np.log(softmax(logits)[np.arange(len(targets)), targets]))
    return loss


def rnn(weights: Weights, sequences: Array, targets: Array) -> float:
    state = np.zeros((len(sequences), WIDTH))
    for tokens in sequences.T:
        state = np.tanh(weights["embedding"][tokens] + state @ weights["recurrent"])
    return cross_entropy(state @ weights["head"], targets)


def attention(weights: Weights, sequences: Array, targets: Array) -> float:
    hidden = weights["embedding"][sequences] + weights["positions"]
    shares = softmax(np.sum(hidden * weights["query"], axis=2))
    return cross_entropy(np.sum(shares[:, :, None] * hidden, axis=1) @ weights["head"], targets)


ENDS = {"embedding": (TOKENS, WIDTH), "head": (WIDTH, TOKENS)}
BENCHMARKS = {
    "rnn": Benchmark("sequences", ENDS | {"recurrent": (WIDTH, WIDTH)}, value_and_grad(rnn), learning_rate=0.3),
    "attention": Benchmark(
        "sequences", ENDS | {"positions": (LENGTH, WIDTH), "query": (WIDTH,)}, value_and_grad(attention), 1.0
    ),
}

if __name__ == "__main__":
    main(BENCHMARKS)
