import pytest
import torch
from models import FAMILIES, VOCABULARY, Decoder

pytestmark = [pytest.mark.trainium, pytest.mark.parametrize("family", FAMILIES)]


def test_a_token_does_not_see_later_ones(family: str, tokens: torch.Tensor) -> None:
    model = Decoder(FAMILIES[family]).to(tokens.device)
    other_ending = torch.cat([tokens[:, :8], (tokens[:, 8:] + 1) % VOCABULARY], dim=1)
    torch.testing.assert_close(model(other_ending)[:, :8].cpu(), model(tokens)[:, :8].cpu())


def test_every_weight_gets_a_gradient(family: str, tokens: torch.Tensor) -> None:
    model = Decoder(FAMILIES[family]).to(tokens.device)
    gradients = torch.autograd.grad(model.loss(tokens), list(model.parameters()))
    assert all(gradient.norm().item() > 0 for gradient in gradients)
