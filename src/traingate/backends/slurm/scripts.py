"""The two scripts of a job: `job.sh`, which Slurm runs on the first node, and `node.sh`, which that runs on each."""

import shlex

from traingate.backends.launch import launch_script
from traingate.backends.slurm import layout, request
from traingate.backends.slurm.images import container_of
from traingate.model.job import Job
from traingate.model.launch import Launch, Workspace
from traingate.model.target import SlurmTarget

_JOB = """\
#!/bin/bash
{directives}

record() {{ echo "{record} $1 $(date +%s.%N) $2"; }}
step() {{ srun --export=ALL --cpu-bind=none --wait=0 --kill-on-bad-exit={kill_others} {srun_options}"$@"; }}

[[ -e node.sh ]] || {{ echo "the job's folder can't be seen from $HOSTNAME"; exit 1; }}
job=$PWD run=${{PWD%/*}} turn=0 signalled=
tree=$run/{tree} cache={cache}
trap 'signalled=1; record signalled' TERM INT HUP
trap 'record ended $?' EXIT
# Slurm runs this script again when it requeues the job, and each turn starts afresh.
while [[ -e turn-$turn ]]; do turn=$((turn + 1)); done
record began $turn
(umask 077; mkdir -p turn-$turn/output "$run/{scratch}" && touch turn-$turn/log-{logs}) && mkdir -p "$cache" || exit

export TRAINGATE_OUTPUT=$job/turn-$turn/output TRAINGATE_SCRATCH=$run/{scratch} TRAINGATE_CACHE=$cache
export TRAINGATE_MASTER_ADDR={address}
# Jobs that share a node have different ids, and each gets a row of ports below the range that the kernel hands out.
port=$((10000 + SLURM_JOB_ID % 1400 * 16))
while grep -qs "$(printf ':%04X ' $port)" /proc/net/tcp /proc/net/tcp6; do port=$((port + 1)); done
export TRAINGATE_MASTER_PORT=$port

{steps}
exit $code
"""

_ALL_DEVICES = """\
# A step inherits what the job asked for, not the whole node that it was given.
gpus=(${SLURM_GPUS_ON_NODE:+--gres=gpu:$SLURM_GPUS_ON_NODE})"""

# For `devices: all`, where Slurm does not count them.
_DEVICE_COUNTS = {
    "neuron": "$(PATH=$PATH:/opt/aws/neuron/bin; neuron-ls --json-output | tr , '\\n' |"
    " awk -F: '/\"nc_count\"/ {n += $NF} END {print n + 0}')",
    "hpu": "$(shopt -s nullglob; set -- /dev/accel/accel[0-9]*; echo $#)",
    "tpu": "$(shopt -s nullglob; set -- /dev/accel[0-9]*; (($#)) || set -- /dev/vfio/[0-9]*; echo $#)",
}

_NODE = """\
job=$1 log=$1/turn-$2/log-${{SLURM_PROCID:-0}}
echo "{record} entered ${{EPOCHREALTIME:-$(date +%s)}} ${{SLURM_PROCID:-0}}"
exec >>"$log" 2>&1
# NFS shows a file's new lines to other hosts when it is closed, or else half a minute later.
(while kill -0 $$ && sleep 1; do : >>"$log" >>"$job/slurm.log"; done &) &>/dev/null </dev/null
# Pyxis and Enroot set these in PyTorch images, for a task that is not a rank here.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT
while IFS= read -r -d '' entry; do export "$entry"; done <"$job/secrets"
export TRAINGATE_NODE_RANK=${{SLURM_PROCID:-0}}{devices}
cd -- "$3" || exit
unset job log entry
set --
"""


def job_script(launch: Launch, target: SlurmTarget, workspace: Workspace) -> str:
    job = launch.job
    layout.refuse_characters("`workdir`", target.workdir or "", "%\\\n\r\0", "Slurm")
    layout.refuse_characters("`data_dir`", target.data_dir or "", "\r\0", "Slurm")
    own = (f"--job-name={layout.job_name(launch, workspace)}", "--output=slurm.log", "--open-mode=append")
    options = [(option,) for option in own] + request.job_options(job, target)
    srun_options = request.options_of("srun_options", target.srun_options, request.OWN_OPTIONS)
    default_cache = f"${{run%/*}}/cache-{workspace.project}"
    return _JOB.format(
        directives="\n".join(map(request.directive, options)),
        record=layout.RECORD,
        kill_others=0 if job.copies else 1,
        srun_options="".join(f"{shlex.join(option)} " for option in srun_options),
        tree=layout.tree_name(launch, workspace),
        cache=layout.home_word(target.data_dir) if target.data_dir else default_cache,
        scratch=f"scratch-{layout.digest(launch.scratch)}",
        logs="0" if job.nodes == 1 else f"{{0..{job.nodes - 1}}}",
        address="127.0.0.1" if job.nodes == 1 else '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
        steps=_steps(job, target),
    )


def _steps(job: Job, target: SlurmTarget) -> str:
    container = container_of(job, target)
    every_gpu = job.devices == "all" and request.wants_gpus(job)
    every_gpu = every_gpu and not request.asks_for_gpus(request.target_options(target))
    words = ["step", *(['"${gpus[@]}"'] if every_gpu else []), *container.srun, *container.enter]
    lines = [
        _ALL_DEVICES if every_gpu else "",
        f"record pulling\n{container.pull} || exit" if container.pull else "",
        f'{" ".join(words)} bash "$job/node.sh" "$job" $turn "$tree"',
        "code=$?",
        container.remove,
    ]
    return "\n".join(filter(None, lines))


def node_script(launch: Launch) -> str:
    """It runs inside the image, so what it sets beats the image's own variables."""
    count = _DEVICE_COUNTS.get(launch.job.arch, "${SLURM_GPUS_ON_NODE:-0}")
    devices = f" TRAINGATE_DEVICES={count}" if launch.job.devices == "all" else ""
    return _NODE.format(record=layout.RECORD, devices=devices) + launch_script(launch)
