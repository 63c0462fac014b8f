"""Trains a tiny Llama or Mixtral to count in threes. Nothing is downloaded."""

import argparse
import os
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from models import FEED_FORWARD, VOCABULARY, decoder
from runtimes import find_runtime
from torch import Tensor
from torch.nn import functional

BATCH, LENGTH = 8, 16


def batch() -> Tensor:
    return (torch.randint(VOCABULARY, (BATCH, 1)) + 3 * torch.arange(LENGTH + 1)) % VOCABULARY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=FEED_FORWARD, default="llama")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--profile-step", type=int)
    parser.add_argument("--profile", type=Path, default=Path("profile"), help="the folder for that step's trace")
    arguments = parser.parse_args()
    torch.manual_seed(int(os.environ.get("TRAINGATE_SEED", "0")))

    runtime = find_runtime()
    print(f"Hardware: {runtime.hardware}")
    model = runtime.place_model(decoder(arguments.model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    for step in range(1, arguments.steps + 1):
        began = time.perf_counter()
        with runtime.profiling(arguments.profile) if step == arguments.profile_step else nullcontext():
            tokens = runtime.place_batch(batch())
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            runtime.finish_step()
        print(f"step {step} | loss {loss.item():.4e} | Step duration: {time.perf_counter() - began:.4f} s")
    print("Finished training run")


if __name__ == "__main__":
    main()
