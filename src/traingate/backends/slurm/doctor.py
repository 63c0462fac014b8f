"""What `traingate doctor` tries on a Slurm target."""

from traingate.backends.slurm import layout, request
from traingate.backends.slurm.login import Login
from traingate.model.errors import TraingateError
from traingate.model.hardware import Probe
from traingate.model.target import SlurmTarget

RUNTIME_REMEDIES = {
    "pyxis": "srun has no --container-image; ask for Pyxis to be installed, or set `runtime: apptainer`",
    "apptainer": "`apptainer` is not on the login node's PATH; put it there, or set `runtime: pyxis`",
}


async def examine(login: Login, target: SlurmTarget) -> list[Probe]:
    options = [word for option in request.target_options(target) for word in option]
    try:
        answer = await login.run("examine", options=options, runtime=target.runtime)
    except TraingateError as error:
        return [Probe("login node", "failed", str(error))]
    lines = (line.split(" ", 2) for line in answer.decode(errors="replace").splitlines())
    found = {name: (code == "0", said.strip()) for name, code, said in lines}

    def probe(name: str, good: str, bad: str, *, needed: bool = True) -> Probe:
        works, said = found.get(name, (False, "no answer"))
        if works:
            return Probe(name, "passed", good.replace("{}", said))
        return Probe(name, "failed" if needed else "skipped", bad.replace("{}", said))

    folder = layout.workdir(target).removeprefix("./")
    return [
        Probe("login node", "passed", f"{login.name} answers"),
        probe("slurm", "{}", "the controller does not answer ({}); ask the cluster's administrators"),
        probe("request", "Slurm accepts the target's options", "{}; mend `partition`, `account`, `qos` or the options"),
        probe("workdir", f"{folder} is writable", f"{folder} can't be written; choose another `workdir`"),
        probe("accounting", "sacct answers", "there is none, so jobs' own records tell how they ended", needed=False),
        probe("runtime", f"{target.runtime} is there", RUNTIME_REMEDIES[target.runtime], needed=bool(target.image)),
    ]
