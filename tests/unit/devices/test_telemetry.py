import os
import platform
import signal
import subprocess

import msgspec
import pytest

from tests.support.vendor_tools import on_path
from traingate.devices import discover
from traingate.model.job import Job
from traingate.model.target import KubernetesTarget, SlurmTarget
from traingate.runner.telemetry import Telemetry

VENDORS = [
    ("nvidia", "cuda", "CUDA_VISIBLE_DEVICES"),
    ("amd", "rocm", "ROCR_VISIBLE_DEVICES"),
    ("rocm", "rocm", "ROCR_VISIBLE_DEVICES"),
    ("intel", "xpu", "ZE_AFFINITY_MASK"),
    ("gaudi", "hpu", "HABANA_VISIBLE_MODULES"),
    ("neuron", "neuron", "NEURON_RT_VISIBLE_CORES"),
    ("tpu", "tpu", "TPU_VISIBLE_CHIPS"),
]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    return on_path(tmp_path, monkeypatch)


def lines_of(bash, env=None, first_report=False):
    """What the bash prints, cut as the launch script cuts it."""
    lines = []
    options = {"env": os.environ | (env or {}), "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["bash", "-c", bash], errors="replace", start_new_session=True, **options) as process:
        for line in process.stdout:
            lines.append(line.rstrip("\n")[:900])
            if first_report and lines[-1].endswith("."):
                os.killpg(process.pid, signal.SIGKILL)
                break
    return lines


def hear(telemetry, node=0, env=None, training=True):
    for line in lines_of(telemetry.describe, env) + lines_of(telemetry.monitor, env, first_report=True):
        telemetry.feed(node, line, training)


def points(telemetry):
    return {name: series.values.round(3).tolist() for name, series in telemetry.series().items()}


def on_slurm(devices, arch="cuda", **keys):
    return Telemetry(Job(name="t", arch=arch, devices=devices, target=SlurmTarget(), **keys), False)


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize(("vendor", "arch", "variable"), VENDORS)
def test_only_the_jobs_own_devices_are_sampled(tools, vendor, arch, variable, local):
    getattr(tools, vendor)(4)
    own = tuple(device for device in discover().devices if device.id in ("1", "2"))
    telemetry = Telemetry(Job(name="t", arch=arch, devices=2), True, own) if local else on_slurm(2, arch)
    hear(telemetry, env={variable: "1,2"})
    power = {} if arch in ("neuron", "tpu") else {"device_power": [203.0]}
    assert points(telemetry) == {"device_load": [0.25], "device_memory": [3072.0], **power}
    recorded = telemetry.provenance("abc", True)
    assert (recorded.arch, recorded.devices, recorded.driver) == (arch, own, discover().driver)


def test_a_gaudi_card_is_sampled_by_its_index_though_it_is_leased_by_its_module(tools):
    tools.gaudi(4)
    telemetry = on_slurm(1, "hpu")
    hear(telemetry, env={"HABANA_VISIBLE_MODULES": "0"})
    assert points(telemetry)["device_load"] == [0.4]


def test_devices_that_a_cgroup_renumbered_are_still_the_jobs(tools):
    tools.nvidia(2)
    telemetry = on_slurm(2)
    hear(telemetry, env={"CUDA_VISIBLE_DEVICES": "6,7"})
    assert points(telemetry)["device_load"] == [0.15]


def test_nodes_are_combined_and_all_their_devices_recorded(tools):
    tools.nvidia(4)
    telemetry = on_slurm(1, nodes=2)
    hear(telemetry, 0, {"CUDA_VISIBLE_DEVICES": "0"})
    hear(telemetry, 1, {"CUDA_VISIBLE_DEVICES": "3"})
    assert points(telemetry) == {"device_load": [0.25], "device_memory": [4096.0], "device_power": [203.0]}
    assert [device.id for device in telemetry.provenance(None, False).devices] == ["0", "3"]


def test_a_cluster_that_names_no_architecture_is_asked(tools):
    tools.amd(2)
    telemetry = on_slurm(2, "cpu")
    hear(telemetry)
    assert (telemetry.provenance(None, False).arch, points(telemetry)["device_load"]) == ("rocm", [0.15])


def test_with_no_tool_in_the_image_there_are_no_samples_but_the_devices_are_counted(tools):
    target = KubernetesTarget(accelerator="v5litepod-16")
    telemetry = Telemetry(Job(name="t", arch="tpu", devices=4, nodes=4, target=target), False)
    hear(telemetry)
    assert telemetry.series() == {}
    assert [device.name for device in telemetry.provenance(None, False).devices] == ["TPU v5e"] * 16


def test_all_devices_of_a_node_with_no_tool_are_counted_from_its_variable(tools):
    telemetry = on_slurm("all")
    hear(telemetry, env={"TRAINGATE_DEVICES": "3"})
    assert len(telemetry.provenance(None, False).devices) == 3


def test_idle_samples_from_before_training_count_only_while_there_are_no_others():
    telemetry = on_slurm(1)
    telemetry.feed(0, "sample:cuda:0 0, 0, 9000, 50.", training=False)
    assert points(telemetry)["device_load"] == [0.0]
    telemetry.feed(0, "sample:cuda:0 0, 90, 100, 50.")
    assert points(telemetry)["device_load"] == [0.9]
    assert points(telemetry)["device_memory"] == [9000, 100]


@pytest.mark.parametrize(
    "line", ["", "sample:cuda:0 ERR!.", "sample:cuda:7 0, 1, 2, 3.", "sample:x.", "sample:cuda:0 0, 1."]
)
def test_a_report_that_cannot_be_read_is_no_sample(line):
    telemetry = on_slurm(1)
    telemetry.feed(0, line)
    assert telemetry.series() == {}


def test_an_unknown_figure_is_left_out_and_is_not_zero():
    telemetry = on_slurm(1)
    telemetry.feed(0, "sample:cuda:0 0, [N/A], 512, [Not Supported].")
    assert points(telemetry) == {"device_memory": [512]}


@pytest.mark.parametrize("local", [True, False])
def test_python_and_its_packages_are_recorded(local):
    telemetry = Telemetry(Job(name="t", run="python train.py"), True) if local else on_slurm(0)
    assert telemetry.monitor == ""
    assert bool(telemetry.describe) is not local
    hear(telemetry)
    recorded = telemetry.provenance("abc", False)
    assert (recorded.python, recorded.commit, recorded.devices) == (platform.python_version(), "abc", ())
    assert recorded.packages["msgspec"] == msgspec.__version__
    assert "ruamel-yaml" in recorded.packages
