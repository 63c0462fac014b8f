"""Real distributed PyTorch training on two pods."""

import re
from pathlib import Path

import pytest

from tests.support.labs import public_frameworks

pytestmark = pytest.mark.xdist_group("kubernetes")

TRAINER = """
import socket, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
inputs = torch.randn(64, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(1, 31):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
            weight.grad = None
    print(f"step {step} loss {loss.item():.6f}")
print(f"host {socket.gethostname()} weights {model.module.weight.sum().item():.6f}")
dist.destroy_process_group()
"""


def test_two_pods_train_one_model(project, cluster, frameworks_python):
    with public_frameworks(frameworks_python) as venv:
        (packages,) = venv.glob("lib/python3*/site-packages")
        project.write("train.py", TRAINER)
        test = {
            "nodes": 2,
            "devices": 1,
            "env": {"PYTHONPATH": "/packages", "OMP_NUM_THREADS": "1", "LD_LIBRARY_PATH": "/libraries"},
            "run": "python3 train.py",
            "checks": {"steps": 30, "loss": {"final_below": 0.01}},
        }
        libraries = next(Path("/usr/lib").glob("*/libstdc++.so.6")).parent
        mounts = [f"{packages}:/packages:ro", f"{libraries}:/libraries:ro"]
        project.suite(
            {"targets": {"k8s": cluster.target(accelerator="nvidia.com/gpu", mounts=mounts)}, "tests": {"ddp": test}}
        )
        ran = project.run()
    assert ran.code == 0, ran.log()
    hosts, weights = zip(*re.findall(r"\[rank \d\] host (\S+) weights (\S+)", ran.log()), strict=True)
    assert (len(set(hosts)), len(set(weights))) == (2, 1)
