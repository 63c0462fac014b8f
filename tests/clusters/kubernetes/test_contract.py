import pytest

from tests.support.contract import BackendContract

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.fixture(scope="module")
def target(cluster):
    return cluster.target()


@pytest.fixture(scope="module")
def backend_env(cluster):
    return cluster.env


@pytest.fixture(scope="module")
def leftovers(cluster):
    return cluster.leftovers


class TestKubernetes(BackendContract):
    pass
