"""A suite for accelerators, rehearsed on a CPU with real JAX and PyTorch."""

JAX = "import jax; print('sees', jax.device_count(), jax.devices()[0].platform)"
GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(ranks := torch.ones(1))
print("sees", int(ranks), "cpu")
dist.destroy_process_group()
"""


def test_both_frameworks_see_as_many_virtual_devices_as_were_asked_for(project, frameworks_python):
    def test(code, devices, **keys):
        checks = {"log": {"contains": [f"sees {devices} cpu"]}}
        return {"run": [str(frameworks_python), "-c", code], "devices": devices, "checks": checks, **keys}

    project.suite({"tests": {"jax": test(JAX, 6), "gloo": test(GLOO, 2, processes="per_device")}})
    ran = project.run("--arch", "cpu")
    assert ran.statuses == {"jax": "passed", "gloo": "passed"}
    ran_on = ran.tests["jax"]["environment"]
    assert (ran_on["arch"], len(ran_on["devices"]), "jax" in ran_on["packages"]) == ("cpu", 6, True)
