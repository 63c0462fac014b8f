"""Images on Slurm: the real Apptainer, and a strict stand-in for Pyxis."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.contract import FOREVER, LOSSES, ODD_TEXT
from tests.support.labs import link_or_copy
from tests.support.project import Project
from tests.support.slurm import slurm_cluster, verdicts, write_suite
from tests.support.tools import conda_tool

pytestmark = pytest.mark.xdist_group("slurm")

SUPPORT = Path(__file__).parents[1] / "support"
TOKEN = "t0ken'with#signs,"
DIGEST = "sha256:" + "ab" * 32
INSIDE = f"""
    grep -q 'lab image' /etc/os-release && cat shipped.txt /data/corpus.txt
    if touch /data/new 2>/dev/null; then exit 1; fi
    printf %s "$GREETING" >"$TRAINGATE_OUTPUT/greeting"
    echo "rank=${{RANK-unset}} secret=${{#SECRET}} token=${{TOKEN-unset}}"
    {LOSSES}
"""


def login(secret="TOKEN"):
    return {"name": "hpc", "registry": {"username": "$oauthtoken", "password_secret": secret}}


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster(accounting=0) as started:
        started.script("rootfs")
        started.write("data/corpus.txt", "words\n")
        (started.home / "data").chmod(0o777)
        yield started


def run(cluster, folder, keys, tests):
    with Project(folder, {"TOKEN": TOKEN, "WRONG": "wrong-token", "SECRET": "12345678"}) as project:
        project.write("shipped.txt", "the tree arrived\n")
        base = {"target": "hpc", "run": INSIDE, "env": {"GREETING": ODD_TEXT}, "secrets": ["SECRET"]}
        target = cluster.target | {"mounts": ["~/data:/data:ro"]} | keys
        write_suite(project, target, {name: base | test for name, test in tests.items()})
        del project.env["TRAINGATE_TARGET"]
        ran = project.run()
        assert "t0ken" not in project.cli("run", "--dry-run").out + ran.out + ran.err
    cluster.assert_empty()
    return ran


@pytest.fixture(scope="module")
def pyxis(cluster, tmp_path_factory):
    image = {"rootfs": str(cluster.folder / "rootfs"), "env": {"GREETING": "image", "PYTORCH_VERSION": "2"}}
    private = image | {"login": ["$oauthtoken", TOKEN]}
    registry = {
        "https://nvcr.example:5000/v2/team/trainer/manifests/1": private,
        "https://registry-1.docker.io/v2/team/hub/manifests/latest": private,
        f"https://ghcr.example/v2/team/pinned/manifests/{DIGEST}": image,
    }
    cluster.write("registry.json", json.dumps(registry))
    pinned = f"ghcr.example/team/pinned:2@{DIGEST}"
    tests = {
        "inside": {"image": "nvcr.example:5000/team/trainer:1", "target": login()},
        "hub": {"image": "docker.io/team/hub", "target": login()},
        "set-up": {
            "image": pinned,
            "nodes": 2,
            "processes": 2,
            "setup": "echo once >>/usr/installed",
            "run": f"cat /usr/installed; {LOSSES}",
        },
        "denied": {"image": "nvcr.example:5000/team/trainer:1", "target": login("WRONG")},
        "missing": {"image": "ghcr.example/team/absent"},
        "nan": {"image": pinned, "run": f"echo step 1 loss nan; {FOREVER}"},
    }
    stand_in = cluster.write("pyxis/srun", (SUPPORT / "pyxis_srun.py").read_text())
    with cluster.shims({"srun": f'exec {stand_in} "$@"', "enroot": '[ "$1" = remove ] && rm -r "/dev/shm/enroot/$3"'}):
        return run(cluster, tmp_path_factory.mktemp("pyxis"), {}, tests)


@pytest.fixture(scope="module")
def apptainer(cluster, tmp_path_factory):
    link_or_copy(conda_tool("apptainer").parent, cluster.folder)
    shutil.copy(SUPPORT / "registry.py", cluster.folder)
    serve = ["/usr/bin/python3", "registry.py", "rootfs", "5000", f"$oauthtoken:{TOKEN}"]
    # It lives in the login node's namespaces, and ends with the lab.
    server = subprocess.Popen([cluster.folder / "bin/as-root", *serve], cwd=cluster.folder, stdout=subprocess.PIPE)
    with server.stdout:
        assert server.stdout.readline() == b"ready\n"
    rootfs = str(cluster.folder / "rootfs")
    tests = {
        "inside": {"image": "10.77.0.1:5000/team/trainer:1", "target": login()},
        "set-up": {
            "image": rootfs,
            "nodes": 2,
            "processes": 2,
            "setup": "echo once >>/dev/shm/installed",
            "run": f"cat /dev/shm/installed; {LOSSES}",
        },
        "denied": {"image": "10.77.0.1:5000/team/trainer:1", "target": login("WRONG")},
        "missing": {"image": "/nowhere/image.sif"},
        "nan": {"image": rootfs, "run": f"echo step 1 loss nan; {FOREVER}"},
    }
    site = f'export PATH={cluster.folder}/conda-apptainer/bin:$PATH APPTAINER_NOHTTPS=true; exec apptainer "$@"'
    with cluster.shims({"apptainer": site}):
        yield run(cluster, tmp_path_factory.mktemp("apptainer"), {"runtime": "apptainer"}, tests)
    server.kill()
    server.wait()


@pytest.fixture(params=["pyxis", "apptainer"])
def ran(request):
    return request.getfixturevalue(request.param)


def test_a_private_image_runs_with_the_tree_mounts_and_the_tests_own_variables(ran):
    assert ran.statuses["inside"] == "passed", ran.tests["inside"]["reason"]
    assert ran.log("inside").splitlines()[:3] == ["the tree arrived", "words", "rank=unset secret=8 token=unset"]
    assert (ran.output("inside") / "greeting").read_text() == ODD_TEXT


def test_setup_runs_once_on_each_node_in_the_tests_container(ran):
    assert ran.statuses["set-up"] == "passed", ran.tests["set-up"]["reason"]
    lines = sorted(line for line in ran.log("set-up").splitlines() if "once" in line)
    assert lines == [f"[rank {rank}] once" for rank in range(4)]


@pytest.mark.parametrize("name", ["denied", "missing"])
def test_an_image_that_cannot_be_had_is_an_error_and_is_not_retried(ran, name):
    assert verdicts(ran)[name] == ("error", "image_pull", 1), ran.tests[name]["reason"]


def test_a_doomed_job_is_ended_inside_its_container(ran):
    assert verdicts(ran)["nan"] == ("failed", "nan_loss", 1)


def test_pyxis_pulls_once_on_each_node_and_keeps_no_container(pyxis, cluster):
    assert pyxis.statuses["hub"] == "passed", pyxis.tests["hub"]["reason"]
    assert len((cluster.home / "pulls").read_text().splitlines()) == 5  # inside, hub, nan, and the nodes of set-up
    assert cluster.as_user("srun", "--nodes=2", "ls", "/dev/shm/enroot") == ""


def test_a_cluster_without_pyxis_says_so(cluster, tmp_path):
    ran = run(cluster, tmp_path, {"image": "ghcr.example/team/trainer"}, {"a": {}})
    assert (ran.code, ran.test["attempts"]) == (3, 1)
    assert "has no Pyxis; set `runtime: apptainer`" in ran.test["reason"]
