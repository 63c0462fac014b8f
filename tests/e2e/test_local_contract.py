import uuid

import pytest

from tests.support.contract import BackendContract
from tests.support.processes import marked_processes


@pytest.fixture(scope="module")
def target():
    return {"backend": "local"}


@pytest.fixture(scope="module")
def backend_env():
    return {"TEST_MARK": uuid.uuid4().hex}


@pytest.fixture
def leftovers(backend_env):
    return lambda: marked_processes(backend_env["TEST_MARK"])


class TestLocal(BackendContract):
    pass
