"""A small character-level language model in NumPy. It knows nothing of traingate: it only prints its loss."""

import argparse
import os
import time

import numpy as np
from numpy.typing import NDArray

CONTEXT, WIDTH, HIDDEN, BATCH = 8, 12, 64, 64
BUG = os.environ.get("BUG", "")
WORDS = (
    ("the", "a", "one", "every"),
    ("small", "quiet", "hungry", "clever"),
    ("otter", "magpie", "badger", "lizard"),
    ("finds", "hides", "carries", "wants"),
    ("berries.", "pebbles.", "shelter.", "worms."),
)

Tokens = NDArray[np.int64]
Weights = dict[str, NDArray[np.float64]]


def write_text(rng: np.random.Generator, sentences: int) -> Tokens:
    text = " ".join(rng.choice(words) for _ in range(sentences) for words in WORDS)
    return np.array([{" ": 26, ".": 27}.get(letter, ord(letter) - ord("a")) for letter in text])


def draw_batch(rng: np.random.Generator, text: Tokens, size: int) -> tuple[Tokens, Tokens]:
    """Stretches of the text, and the letter that follows each."""
    starts = rng.integers(len(text) - CONTEXT, size=size)
    return text[starts[:, None] + np.arange(CONTEXT)], text[starts + CONTEXT]


def loss_and_gradients(weights: Weights, inputs: Tokens, labels: Tokens) -> tuple[float, Weights]:
    rows = np.arange(len(labels))
    embedded = weights["embed"][inputs].reshape(len(labels), -1)
    hidden = np.tanh(embedded @ weights["mix"])
    logits = hidden @ weights["out"]
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    loss = float(-np.log(shares[rows, labels]).mean())

    shares[rows, labels] -= 1
    d_logits = shares / len(labels)
    d_hidden = d_logits @ weights["out"].T * (1 - hidden**2)
    d_embed = np.zeros_like(weights["embed"])
    np.add.at(d_embed, inputs, (d_hidden @ weights["mix"].T).reshape(*inputs.shape, WIDTH))
    return loss, {"embed": d_embed, "mix": embedded.T @ d_hidden, "out": hidden.T @ d_logits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--one-batch", action="store_true", help="train on the same batch over and over")
    parser.add_argument("--save", help="where to write the weights")
    args = parser.parse_args()

    rng = np.random.default_rng(int(os.environ.get("TRAINGATE_SEED", "0")))
    text, held_out = write_text(rng, 500), write_text(rng, 100)
    shapes = {"embed": (28, WIDTH), "mix": (CONTEXT * WIDTH, HIDDEN), "out": (HIDDEN, 28)}
    weights = {name: rng.normal(size=shape) * (1 if name == "embed" else 0.1) for name, shape in shapes.items()}
    momentum = {name: np.zeros(shape) for name, shape in shapes.items()}
    inputs, labels = draw_batch(rng, text, BATCH)

    for step in range(1, args.steps + 1):
        began = time.perf_counter()
        if not args.one_batch:
            inputs, labels = draw_batch(rng, text, BATCH)
        loss, gradients = loss_and_gradients(weights, inputs, inputs[:, -1] if BUG == "unshifted-labels" else labels)
        lr = 0.0 if BUG == "frozen" else 0.1 * (1 - 0.9 * step / args.steps)
        for name, gradient in gradients.items():
            momentum[name] = 0.9 * momentum[name] + gradient
            weights[name] -= lr * momentum[name]
        if step == 20 and BUG == "nan":
            weights["out"][0, 0] = np.nan
        if step == 20 and BUG == "hang":
            time.sleep(3600)
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        took_ms = (time.perf_counter() - began) * 1000
        print(f"step {step} | loss {loss:.4f} | grad_norm {norm:.4f} | lr {lr:.5f} | step_time {took_ms:.3f} ms")

    print(f"eval_loss {loss_and_gradients(weights, *draw_batch(rng, held_out, 1024))[0]:.4f}")
    if args.save:
        np.savez(args.save, embed=weights["embed"], mix=weights["mix"], out=weights["out"])


if __name__ == "__main__":
    main()
