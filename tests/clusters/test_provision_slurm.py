"""Environments and data on a real Slurm cluster's shared disk, and samples from its nodes."""

import shutil

import pytest

from tests.support.provision import SAMPLED, assert_provided, counting, write_provided
from tests.support.slurm import slurm_cluster, write_suite
from tests.support.vendor_tools import Tools

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as started:
        yield started


def test_pip_builds_once_on_the_shared_disk_and_each_run_imports_its_own_code(project, cluster):
    write_provided(project, cluster.target | {"data_dir": "cache"})
    both = [project.start("prepare") for _ in range(2)]
    for prepared in map(project.finish, both):
        assert prepared.code == 0, prepared.out + prepared.err
    with cluster.counting_calls() as calls:
        assert (project.cli("prepare").out, calls()) == ("Nothing to prepare: all is up to date.\n", [])
    project.write("src/mymodel.py", "WHO = 'edited since'")
    assert_provided(project.run(), "edited since")

    shutil.rmtree(cluster.home / "cache/data")  # as a cluster's purge would
    assert_provided(project.run(), "edited since", "install prepare prepare")
    assert len(list(cluster.home.glob("cache/environments/*.d/projects/*.d"))) == 1


def test_each_nodes_own_devices_are_sampled_and_recorded(project, cluster, tmp_path):
    test = {"nodes": 2, "devices": 2, "run": SAMPLED, "checks": {"device_load": {"median_above": 0.1}}}
    write_suite(project, cluster.target, {"t": test})
    with cluster.shims({"nvidia-smi": counting(Tools(tmp_path).nvidia(4))}):
        ran = project.run()
    assert ran.code == 0, ran.err
    assert (ran.test["metrics"]["device_memory"]["median"], ran.test["metrics"]["device_power"]["first"][1]) == (
        2048,
        402,
    )
    ran_on = ran.test["environment"]
    assert (ran_on["arch"], [device["name"] for device in ran_on["devices"]]) == ("cuda", ["NVIDIA H100 80GB HBM3"] * 4)
    assert ran.test["accelerator_s"] == pytest.approx(4 * ran.test["ran_s"], abs=0.01)
