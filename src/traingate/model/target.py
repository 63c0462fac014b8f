"""Where jobs run. These types are also the schema of `targets:`."""

from typing import Any, Literal

from traingate.model.keys import Keys
from traingate.model.units import Arch, Count, Positive, Seconds


class Registry(Keys, frozen=True, kw_only=True):
    """The login for the image's registry. `password_secret` names a variable."""

    username: str
    password_secret: str


class CiLeg(Keys, frozen=True, kw_only=True):
    """Makes the target a leg of the generated workflow."""

    runs_on: str | tuple[str, ...] | dict[str, Any] = "ubuntu-latest"
    steps: tuple[dict[str, Any], ...] = ()
    env: dict[str, str] = {}
    permissions: dict[str, Literal["read", "write", "none"]] = {}


class BaseTarget(Keys, frozen=True, kw_only=True, tag_field="backend"):
    arch: Arch | None = None
    data_dir: str | None = None
    artifacts: str | None = None
    ci: CiLeg | None = None

    @property
    def backend(self) -> str:
        return str(self.__struct_config__.tag)


class LocalTarget(BaseTarget, frozen=True, kw_only=True, tag="local"):
    """This machine."""

    devices: Count | None = None


class ImageTarget(BaseTarget, frozen=True, kw_only=True):
    image: str | None = None
    mounts: tuple[str, ...] = ()
    registry: Registry | None = None


class ContainerTarget(ImageTarget, frozen=True, kw_only=True, tag="container"):
    """A container on this machine."""

    engine: Literal["docker", "podman"] = "docker"
    options: tuple[str, ...] = ()


class SlurmTarget(ImageTarget, frozen=True, kw_only=True, tag="slurm"):
    """A Slurm cluster. Without `host`, this machine is its login node."""

    host: str | None = None
    ssh_config: str | None = None
    workdir: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    exclusive: bool = False
    sbatch_options: tuple[str, ...] = ()
    srun_options: tuple[str, ...] = ()
    runtime: Literal["pyxis", "apptainer"] = "pyxis"


class KubernetesTarget(ImageTarget, frozen=True, kw_only=True, tag="kubernetes"):
    """A Kubernetes cluster. `accelerator` is a resource such as `nvidia.com/gpu`, or a TPU type."""

    context: str | None = None
    namespace: str | None = None
    accelerator: str | None = None
    slices: Positive = 1
    queue: str | None = None
    node_selector: dict[str, str] = {}
    service_account: str | None = None
    hold: Seconds = 600.0  # how long a finished pod waits, with its accelerators, for its output to be collected
    pod: dict[str, Any] = {}


Target = LocalTarget | ContainerTarget | SlurmTarget | KubernetesTarget
