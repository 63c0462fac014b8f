"""One-layer decoders over bytes, each with the trait that sets its family apart."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS = 128, 32, 4


@dataclass(frozen=True)
class Family:
    normalises_queries_and_keys: bool = False
    residual_scale: float = 1.0


FAMILIES = {
    "llama": Family(),
    "qwen3": Family(normalises_queries_and_keys=True),
    "granite": Family(residual_scale=0.25),
}


def rotate(heads: Tensor) -> Tensor:
    """Rotary positions, for a tensor of [batch, head, position, feature]."""
    first, second = heads.chunk(2, dim=-1)
    positions, pairs = (torch.arange(size, device=heads.device) for size in first.shape[-2:])
    angles = positions[:, None] * 100.0 ** (-pairs / len(pairs))
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: Tensor, shard: int = 0, shards: int = 1) -> Tensor:
        """With several shards, one's part of the result. The parts add up to the whole."""
        gate, up = (layer.weight.chunk(shards)[shard] for layer in (self.gate, self.up))
        down = self.down.weight.chunk(shards, dim=1)[shard]
        return (functional.silu(hidden @ gate.T) * (hidden @ up.T)) @ down.T


class Decoder(nn.Module):
    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.queries_keys_values = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward = FeedForward()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def attend(self, hidden: Tensor) -> Tensor:
        queries, keys, values = self.queries_keys_values(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.family.normalises_queries_and_keys:
            queries, keys = _normalise(queries), _normalise(keys)
        attended = functional.scaled_dot_product_attention(rotate(queries), rotate(keys), values, is_causal=True)
        mixed: Tensor = self.mix(attended.transpose(1, 2).flatten(2))
        return mixed

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        hidden = hidden + self.family.residual_scale * self.attend(_normalise(hidden))
        hidden = hidden + self.family.residual_scale * self.feed_forward(_normalise(hidden))
        logits: Tensor = self.head(_normalise(hidden))
        return logits

    def loss(self, tokens: Tensor) -> Tensor:
        return functional.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def _normalise(hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:])
