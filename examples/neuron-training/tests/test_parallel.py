"""traingate starts one pytest for each rank, and they meet in the collectives."""

import pytest
import torch
import torch.distributed as dist
from models import FAMILIES, Decoder

pytestmark = [pytest.mark.trainium, pytest.mark.two_ranks]


def test_data_parallel_gradients_are_those_of_the_whole_batch(rank: int, tokens: torch.Tensor) -> None:
    model = Decoder(FAMILIES["llama"]).to(tokens.device)
    weights, ranks = list(model.parameters()), dist.get_world_size()
    expected = torch.autograd.grad(model.loss(tokens), weights)
    own = torch.autograd.grad(model.loss(tokens.chunk(ranks)[rank]), weights)
    for gradient, whole in zip(own, expected, strict=True):
        dist.all_reduce(gradient)
        torch.testing.assert_close(gradient.cpu() / ranks, whole.cpu())


@torch.no_grad()
def test_tensor_parallel_shards_add_up_to_the_whole_layer(rank: int, tokens: torch.Tensor) -> None:
    model = Decoder(FAMILIES["llama"]).to(tokens.device)
    hidden = model.embedding(tokens)
    part = model.feed_forward(hidden, rank, dist.get_world_size())
    dist.all_reduce(part)
    torch.testing.assert_close(part.cpu(), model.feed_forward(hidden).cpu())
