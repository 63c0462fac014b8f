"""Environments, data and samples in real pods. A mount stands in for an image that has pip."""

import pytest

from tests.support.provision import REPORT, SAMPLED, assert_provided, counting, write_provided
from tests.support.vendor_tools import Tools
from traingate.environments.steps import pip_wheel

pytestmark = pytest.mark.xdist_group("kubernetes")

PIP = f"{pip_wheel()}:/opt/traingate/pip.whl:ro"


def test_a_pod_with_no_lasting_disk_provides_for_itself_and_samples_its_devices(project, cluster, tmp_path):
    counting(tools := Tools(tmp_path / "tools").nvidia(2))
    mounts = [PIP, f"{tools.folder}/nvidia-smi:/usr/bin/nvidia-smi:ro"]
    target = cluster.target(accelerator="nvidia.com/gpu", mounts=mounts)
    write_provided(project, target, devices=2, run=f"{REPORT}\n{SAMPLED}")
    ran = project.run()
    assert_provided(ran, "first")
    assert ran.test["metrics"]["device_load"]["median"] == pytest.approx(0.15)
    assert [device["name"] for device in ran.test["environment"]["devices"]] == ["NVIDIA H100 80GB HBM3"] * 2


def test_with_a_lasting_disk_each_step_is_a_job_and_is_done_once(project, cluster, tmp_path):
    write_provided(project, cluster.target(data_dir=str(tmp_path / "data"), mounts=[PIP]))
    ran = project.run()
    assert_provided(ran, "first")
    assert [step in ran.err for step in ("install ml", "prepare t")] == [True, True]
