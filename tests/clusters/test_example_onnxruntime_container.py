"""examples/onnxruntime-training on its own target, in real Docker. The lab's image stands in for the CUDA one."""

import json
import sysconfig

import pytest

from tests.support.examples import assert_all_passed, checks_of, copy_example, edit, onnxruntime_packages
from tests.support.labs import public_frameworks

pytestmark = pytest.mark.xdist_group("container")


def test_onnx_runtime_trains_in_a_container(project, container_lab, frameworks_python):
    copy_example("onnxruntime-training", project.root)
    project.env |= container_lab
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"  # the image has no C++ runtime
    with public_frameworks(frameworks_python) as venv:
        mounts = [f"{venv}:/venv:ro", f"{onnxruntime_packages()}:/onnxruntime:ro", f"{libraries}:{libraries}:ro"]
        image = f"image: {container_lab['CONTAINER_LAB_IMAGE']}\n    mounts: {json.dumps(mounts)}"
        edit(project.root / "traingate.yaml", "image: onnxruntime-training:ci", image)
        paths = ["--set", "env.PATH=/venv/bin:/usr/bin", "--set", "env.PYTHONPATH=/onnxruntime"]
        ran = project.run("examples", "parity", "--target", "gpu", "--arch", "cpu", *paths)
    assert_all_passed(ran, ["examples", "parity/runtime=pytorch", "parity/runtime=onnxruntime"])
    assert "same_loss_as" in checks_of(ran.tests["parity/runtime=onnxruntime"], "passed")
    assert "rootdir: /traingate/tree" in ran.log("examples")
