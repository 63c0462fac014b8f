"""Trains a tiny Llama with Transformers' Trainer to continue counting sequences. Nothing is downloaded."""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 32, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--bug", choices=["none", "shifted-twice"], default="none")
    arguments = parser.parse_args()
    seed = int(os.environ.get("TRAINGATE_SEED", "0"))
    set_seed(seed)

    # Each token is the last plus one, but for one in two, which is drawn afresh.
    sequences = torch.randint(VOCABULARY, (4096, LENGTH))
    for position in range(1, LENGTH, 2):
        sequences[:, position] = (sequences[:, position - 1] + 1) % VOCABULARY
    # The model shifts its labels by itself. Shifting them here too is a classic bug: training still runs.
    labels = sequences.roll(-1, dims=1) if arguments.bug == "shifted-twice" else sequences

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=LENGTH,
    )
    training = TrainingArguments(
        output_dir=os.environ.get("TRAINGATE_OUTPUT", "output"),
        max_steps=arguments.steps,
        per_device_train_batch_size=64,
        learning_rate=2e-2,
        logging_steps=1,
        save_steps=arguments.steps,
        report_to="none",
        seed=seed,
    )
    rows = [{"input_ids": row, "labels": label} for row, label in zip(sequences, labels, strict=True)]
    Trainer(model=LlamaForCausalLM(config), args=training, train_dataset=rows).train()


if __name__ == "__main__":
    main()
