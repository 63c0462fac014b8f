import pytest

from tests.support.labs import lab


@pytest.fixture(scope="session")
def container_lab():
    """The variables of real Docker and Podman engines, for tests in the group "container"."""
    with lab("container") as variables:
        yield variables
