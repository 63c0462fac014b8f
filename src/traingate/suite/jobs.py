"""A test's keys to a `Job`."""

from typing import Any

from msgspec import structs

from traingate.model.checks import Checks, SameLossCheck
from traingate.model.job import Job, Prepare
from traingate.model.target import KubernetesTarget, Target
from traingate.suite.keys import TestKeys

_AS_WRITTEN = tuple(
    name
    for name in Job.__struct_fields__
    if name in TestKeys.__struct_fields__ and name not in ("target", "arch", "environment", "needs")
)


def make_job(name: str, keys: TestKeys, target: Target, twin: str | None = None, **placed: Any) -> Job:
    fields = {key: getattr(keys, key) for key in _AS_WRITTEN} | placed
    fields["prepare"] = Prepare(run=keys.prepare) if isinstance(keys.prepare, str) else keys.prepare
    fields["prepare"] = fields["prepare"] if keys.prepare else None
    fields["image"] = keys.image or getattr(target, "image", None)
    fields["secrets"] = tuple(dict.fromkeys(keys.secrets))
    fields["checks"] = _compared_with(keys.checks, twin)
    if keys.devices is None:
        fields["devices"] = "all" if "per_device" in (keys.copies, keys.processes) else 0
    if isinstance(target, KubernetesTarget):
        fields |= _sliced(keys, target)
    return Job(name=name, target=target, environment_name=keys.environment, memory_mib=keys.memory, **fields)


def _compared_with(checks: Checks, twin: str | None) -> Checks:
    written = checks.same_loss_as
    if written is None:
        return checks
    resolved = structs.replace(written, test=twin) if twin and isinstance(written, SameLossCheck) else twin
    return structs.replace(checks, same_loss_as=resolved)


def _sliced(keys: TestKeys, target: KubernetesTarget) -> dict[str, int]:
    from traingate.devices.tpu_slices import tpu_slice

    if tpu := tpu_slice(target.accelerator) if target.accelerator else None:
        return {"nodes": tpu.hosts * target.slices, "devices": tpu.chips_per_host}
    return {"nodes": keys.nodes * target.slices}
