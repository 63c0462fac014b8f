import uuid

import pytest

from tests.support.contract import BackendContract
from tests.support.processes import marked_processes


class TestLocal(BackendContract):
    @pytest.fixture(scope="class")
    def target(self):
        return {"backend": "local"}

    @pytest.fixture(scope="class")
    def backend_env(self):
        return {"TEST_MARK": uuid.uuid4().hex}

    @pytest.fixture
    def leftovers(self, backend_env):
        return lambda: marked_processes(backend_env["TEST_MARK"])
