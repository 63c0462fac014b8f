"""Trains a model on one sentence. It asserts nothing: traingate reads the losses, and ends it once it has a verdict."""

import argparse
import os

import accelerator
import torch
from models import FAMILIES, Decoder

SENTENCE = b"A model that cannot learn one sentence by heart will not learn a language."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FAMILIES)
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    torch.manual_seed(int(os.environ.get("TRAINGATE_SEED", "0")))

    model = Decoder(FAMILIES[arguments.model]).to(accelerator.device())
    tokens = torch.tensor([list(SENTENCE)], device=accelerator.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loss_of = accelerator.compiled(model.loss)

    for step in range(1, arguments.steps + 1):
        loss = loss_of(tokens)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        accelerator.end_step()
        print(f"step {step} | loss {loss.item():.4g}")


if __name__ == "__main__":
    main()
