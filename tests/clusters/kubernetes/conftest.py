import pytest

from tests.support.kubernetes import JOBSET_CRD, Cluster
from tests.support.labs import lab
from tests.support.project import Project


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    crds = {"crds": JOBSET_CRD} if JOBSET_CRD.exists() else {}
    with lab("kubernetes", tpus=64, **crds) as variables:
        yield Cluster(variables, tmp_path_factory.mktemp("kubernetes"))


@pytest.fixture
def project(tmp_path, cluster):
    """A project whose user has only the Role that the docs give. It must leave the namespace empty."""
    with Project(tmp_path / "my prøject", cluster.env | {"TRAINGATE_TARGET": "k8s"}) as made:
        yield made
    cluster.assert_empty()


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory, cluster):
    """The same, for one run whose many jobs share the cluster side by side."""
    with Project(tmp_path_factory.mktemp("project"), cluster.env | {"TRAINGATE_TARGET": "k8s"}) as made:
        yield made
    cluster.assert_empty()
