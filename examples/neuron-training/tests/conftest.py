import atexit
import shutil

import accelerator
import pytest
import torch
import torch.distributed as dist
from models import VOCABULARY


def pytest_runtest_setup(item: pytest.Item) -> None:
    # Kind at a desk, and green in CI unless something counts the skips. The suite's `cases` check does.
    if item.get_closest_marker("trainium") and accelerator.ON_NEURON and not shutil.which("neuronx-cc"):
        pytest.skip("the Neuron compiler is not installed")


@pytest.fixture
def tokens() -> torch.Tensor:
    """A batch that is the same on every rank, as are the weights that are made after it."""
    torch.manual_seed(0)
    return torch.randint(VOCABULARY, (4, 16)).to(accelerator.device())


@pytest.fixture(scope="session")
def rank() -> int:
    accelerator.join_ranks()
    # Not in a teardown: a rank that failed would bring down its peers, and be stopped, before it had said why.
    atexit.register(dist.destroy_process_group)
    return dist.get_rank()
