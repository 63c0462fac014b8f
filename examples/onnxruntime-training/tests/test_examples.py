"""Runs each example to its end. No assertion looks at a loss: traingate judges what each case printed."""

import os
from pathlib import Path

import pytest
import train
from tasks import TASKS

pytestmark = pytest.mark.skipif(not os.environ.get("RUN_SLOW"), reason="slow: set RUN_SLOW=1")


@pytest.mark.parametrize("task", TASKS)
def test_an_example_trains_and_exports_its_model(task: str, tmp_path: Path) -> None:
    train.main([task, "--export", str(tmp_path / "model.onnx")])
    assert (tmp_path / "model.onnx").stat().st_size > 0
