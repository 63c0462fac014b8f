import base64
import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.kubernetes import documented_role
from traingate.backends.kubernetes import BACKEND
from traingate.backends.kubernetes.doctor import PERMISSIONS
from traingate.backends.kubernetes.manifests import Manifests
from traingate.model.errors import UsageError
from traingate.model.job import Job
from traingate.model.launch import Launch, Workspace
from traingate.model.target import KubernetesTarget, Registry

WORKSPACE = Workspace("run-1", "my: suite", "0123456789ab", Path("/project"), {"TOKEN": "s3cr3t"})


def launch(shares_scratch=False, **keys):
    job = Job(**{"name": "llama/fsdp=4", "image": "trainer:1", "run": "true"} | keys)
    return Launch("tg-llama", job, Path("/project"), Path("/out"), "key", shares_scratch=shares_scratch)


def planned(target=None, **keys):
    return list(YAML(typ="safe").load_all(BACKEND(KubernetesTarget(**target or {}), WORKSPACE).plan(launch(**keys))))


def pod(target=None, **keys):
    spec = planned(target, **keys)[0]["spec"]
    if "replicatedJobs" in spec:
        spec = spec["replicatedJobs"][0]["template"]["spec"]
    return spec["template"]["spec"]


def test_a_test_is_an_indexed_job_with_a_headless_service():
    job, service, *_ = planned(nodes=3)
    assert (job["kind"], job["spec"]["completionMode"], job["spec"]["completions"]) == ("Job", "Indexed", 3)
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pod(nodes=3)["subdomain"])
    assert service["spec"]["selector"].items() <= job["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("accelerator", "arch", "resource"),
    [
        (None, "cuda", "nvidia.com/gpu"),
        (None, "rocm", "amd.com/gpu"),
        (None, "hpu", "habana.ai/gaudi"),
        ("gpu.intel.com/xe", "xpu", "gpu.intel.com/xe"),
        ("aws.amazon.com/neuroncore", "neuron", "aws.amazon.com/neuroncore"),
    ],
)
def test_devices_are_asked_for_by_the_vendors_resource(accelerator, arch, resource):
    spec = pod({"accelerator": accelerator}, arch=arch, devices=4, cpus=8, memory_mib=1024)
    limits = {resource: "4", "memory": "1024Mi"}
    assert spec["containers"][0]["resources"] == {"limits": limits, "requests": limits | {"cpu": "8"}}
    assert [toleration["key"] for toleration in spec["tolerations"]] == [resource]


def test_a_test_without_devices_holds_no_accelerator():
    assert "resources" not in pod({"accelerator": "nvidia.com/gpu"}, arch="cuda")["containers"][0]


@pytest.mark.parametrize(
    ("name", "label", "topology", "hosts", "chips"),
    [
        ("v6e-1", "tpu-v6e-slice", "1x1", 1, 1),
        ("v6e-4", "tpu-v6e-slice", "2x2", 1, 4),
        ("v6e-8", "tpu-v6e-slice", "2x4", 2, 4),
        ("v6e-8t", "tpu-v6e-slice", "2x4", 1, 8),
        ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 4, 4),
        ("v5p-128", "tpu-v5p-slice", "4x4x4", 16, 4),
        ("v4-32", "tpu-v4-podslice", "2x2x4", 4, 4),
    ],
)
def test_a_tpu_type_gives_selectors_hosts_and_chips(name, label, topology, hosts, chips):
    target = {"accelerator": name, "slices": 2}
    (replicated,) = planned(target, nodes=2 * hosts)[0]["spec"]["replicatedJobs"]
    job = replicated["template"]["spec"]
    spec = job["template"]["spec"]
    assert (replicated["replicas"], job["parallelism"], job["completions"]) == (2, hosts, hosts)
    assert list(spec["nodeSelector"].values()) == [label, topology]
    assert spec["containers"][0]["resources"]["limits"] == {"google.com/tpu": str(chips)}
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")


def test_an_unknown_tpu_type_lists_the_valid_ones():
    with pytest.raises(UsageError, match=r"v6e-5.*v4-32.*v5litepod-16.*v6e-256"):
        planned({"accelerator": "v6e-5"})


def test_the_users_pod_is_merged_and_cannot_replace_the_test_by_accident():
    extra = {
        "tolerations": [{"key": "spot"}],
        "enableServiceLinks": None,
        "volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}],
        "containers": [
            {"name": "main", "resources": {"limits": {"efa": 4}}, "securityContext": {"runAsUser": 7}},
            {"name": "proxy", "image": "proxy:1"},
        ],
    }
    spec = pod({"pod": extra}, arch="cuda", devices=1)
    test, keeper, proxy = spec["containers"]
    assert test["resources"]["limits"] == {"nvidia.com/gpu": "1", "efa": 4}
    assert (test["name"], keeper["securityContext"], proxy["name"]) == ("test", {"runAsUser": 7}, "proxy")
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in spec["volumes"]
    assert "enableServiceLinks" not in spec


def test_mounts_are_node_paths_or_claims_and_may_hold_the_data_folder():
    spec = pod({"mounts": ("/mnt/a b:/a:ro", "datasets:/data", "datasets:/again"), "data_dir": "/data/cache"})
    assert spec["volumes"][3:] == [
        {"name": "mount-0", "hostPath": {"path": "/mnt/a b"}},
        {"name": "mount-1", "persistentVolumeClaim": {"claimName": "datasets"}},
    ]
    mounts = [tuple(mount.values()) for mount in spec["containers"][0]["volumeMounts"][3:]]
    assert mounts == [("mount-0", "/a", True), ("mount-1", "/data", False), ("mount-1", "/again", False)]


@pytest.mark.parametrize(
    ("target", "keys", "words"),
    [
        ({}, {"image": None}, "has no image"),
        ({}, {"devices": "all"}, "ask for a number"),
        ({}, {"shares_scratch": True}, "pods share no disk"),
        ({"accelerator": "v4-32"}, {"nodes": 3}, "number of hosts"),
        ({"data_dir": "cache"}, {}, "absolute path"),
        ({"queue": "My Queue"}, {}, "not a valid name"),
        ({"mounts": ("./data:/data",)}, {}, "CLAIM:/PATH"),
        ({"mounts": ("/data:/data:z",)}, {}, "CLAIM:/PATH"),
        ({"pod": {"containers": {"env": []}}}, {}, "containers must be a list"),
        ({"pod": {"volumes": "data"}, "data_dir": "/data"}, {}, "volumes must be a list"),
        ({"pod": {"containers": [{"volumeMounts": 3}]}}, {}, "volumeMounts must be a list"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_starts(target, keys, words):
    with pytest.raises(UsageError, match=words):
        planned(target, **keys)


def test_a_plan_holds_no_secret_and_the_users_text_only_in_the_configmap():
    registry = Registry(username="ci", password_secret="TOKEN")
    job, *others = planned({"registry": registry}, secrets=("TOKEN",), run="echo $$ $(HOME)")
    assert [set(one["data"].values()) for one in others if one["kind"] == "Secret"] == [{""}, {""}]
    assert "$" not in json.dumps(job)  # Kubernetes would rewrite it
    assert "echo $$ $(HOME)" in others[-1]["data"]["launch.sh"]


@pytest.mark.parametrize(
    ("image", "host"), [("team/trainer", "docker.io"), ("nvcr.io/nvidia/jax", "nvcr.io"), ("hub:5000/a", "hub:5000")]
)
def test_the_registry_login_is_for_the_images_own_registry(image, host):
    manifests = Manifests(KubernetesTarget(registry=Registry(username="ci", password_secret="TOKEN")), WORKSPACE)
    secret = manifests.belongings(launch(image=image), WORKSPACE.secrets)[1]
    config = json.loads(base64.b64decode(secret["data"][".dockerconfigjson"]))
    assert config == {"auths": {host: {"auth": base64.b64encode(b"ci:s3cr3t").decode()}}}


def test_doctor_asks_for_just_what_the_documented_role_gives():
    given = {
        ".".join([*rule["resources"], *filter(None, rule["apiGroups"])]): tuple(rule["verbs"])
        for rule in documented_role()["rules"]
    }
    assert given == PERMISSIONS
