"""Two small classification tasks, each a PyTorch model and made-up data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

CLASSES, BATCH = 4, 64
WORDS, LENGTH, WIDTH = 32, 12, 16
SIDE = 8

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Batch]


def _text_model() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), nn.Flatten(), nn.Linear(LENGTH * WIDTH, 32), nn.Tanh(), nn.Linear(32, CLASSES)
    )


def _texts(random: torch.Generator) -> Batch:
    """Each topic has words of its own, which make up about half of a text."""
    topics = torch.randint(CLASSES, (BATCH,), generator=random)
    words = torch.randint(WORDS, (BATCH, LENGTH), generator=random)
    on_topic = torch.rand(BATCH, LENGTH, generator=random) < 0.5
    return torch.where(on_topic, words - words % CLASSES + topics[:, None], words), topics


def _image_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * (SIDE - 2) ** 2, CLASSES))


def _images(random: torch.Generator) -> Batch:
    """Noise, with one brighter band whose place is the label."""
    bands = torch.randint(CLASSES, (BATCH,), generator=random)
    bright = torch.arange(SIDE) * CLASSES // SIDE == bands[:, None]
    return torch.randn(BATCH, 1, SIDE, SIDE, generator=random) + bright[:, None, :, None], bands


TASKS = {"text": Task(_text_model, _texts), "image": Task(_image_model, _images)}
