"""The steps of the generated jobs. Users' text reaches a script only through variables."""

from typing import Any

from traingate.suite.workflow.legs import Leg

Step = dict[str, Any]

SSH_VARIABLES: tuple[str, ...] = ("SSH_PRIVATE_KEY", "SSH_KNOWN_HOSTS")
CLUSTER_VARIABLES = ("KUBECONFIG_DATA",)
INSTALL_VARIABLE = "TRAINGATE_INSTALL"

# The runner empties its temporary folder after each job, so nothing stays behind on a self-hosted machine.
_INSTALL = """\
: "${SOURCE:?Set the repository variable TRAINGATE_INSTALL to a pip requirement for traingate.}"
"$PYTHON" -m venv "$RUNNER_TEMP/traingate/venv"
"$RUNNER_TEMP/traingate/venv/bin/pip" install --quiet -- "$SOURCE"
# Only the command goes on PATH, so that the tests keep their own Python.
mkdir -p "$RUNNER_TEMP/traingate/bin"
ln -sf ../venv/bin/traingate "$RUNNER_TEMP/traingate/bin/traingate"
echo "$RUNNER_TEMP/traingate/bin" >> "$GITHUB_PATH"
"""
_SSH = """\
if [ -z "${SSH_PRIVATE_KEY+named}" ]; then
  echo "The target's ci.env has no SSH_PRIVATE_KEY, so the runner's own SSH configuration is used."
  exit 0
fi
: "${SSH_PRIVATE_KEY:?The secret is empty.}"
: "${SSH_KNOWN_HOSTS:?Set it to the output of ssh-keyscan for the login node.}"
umask 077
folder="$RUNNER_TEMP/traingate"
printf '%s\\n' "$SSH_PRIVATE_KEY" > "$folder/key"
printf '%s\\n' "$SSH_KNOWN_HOSTS" > "$folder/known_hosts"
printf '#!/usr/bin/env bash\\nexec %q -i %q -o %q "$@"\\n' \\
  "$(command -v ssh)" "$folder/key" "UserKnownHostsFile=\\"$folder/known_hosts\\"" > "$folder/bin/ssh"
chmod +x "$folder/bin/ssh"
"""
_CLUSTER = """\
if [ -z "${KUBECONFIG_DATA+named}" ]; then
  echo "The target's ci.env has no KUBECONFIG_DATA, so the runner's own kubeconfig is used."
  exit 0
fi
: "${KUBECONFIG_DATA:?The secret is empty.}"
umask 077
printf '%s\\n' "$KUBECONFIG_DATA" > "$RUNNER_TEMP/traingate/kubeconfig"
echo "KUBECONFIG=$RUNNER_TEMP/traingate/kubeconfig" >> "$GITHUB_ENV"
"""
_MERGE = """\
read -ra legs <<< "$LEGS"
mkdir -p "$RUNNER_TEMP/traingate/legs"
cd "$RUNNER_TEMP/traingate/legs"
for leg in "${legs[@]}"; do
  # After "Re-run failed jobs", a leg that passed has only an earlier attempt.
  for ((attempt = GITHUB_RUN_ATTEMPT; attempt > 0; attempt--)); do
    if [ -d "../runs/$leg/$attempt" ]; then mv "../runs/$leg/$attempt" "$leg"; break; fi
  done
done
# A leg that left nothing is an error in the report.
exec traingate report "${legs[@]/#/./}" --out ../report
"""
_ALL_ENDED_WELL = """\
case "$RESULTS" in
  *failure* | *cancelled*) echo "::error::A job failed or was cancelled." && exit 1 ;;
esac
"""
_RUNS = "${{ runner.temp }}/traingate/runs"


def script(name: str, run: str, env: dict[str, str] | None = None, when: str | None = None) -> Step:
    return {"name": name, **({"if": when} if when else {}), **({"env": env} if env else {}), "run": run}


def checkout(*, with_history: bool) -> Step:
    history = {"fetch-depth": 0} if with_history else {}
    return {"uses": "actions/checkout@v5", "with": {**history, "persist-credentials": False}}


def install(source: str) -> list[Step]:
    python = {"python-version": "3.12", "update-environment": False}
    env = {"PYTHON": "${{ steps.traingate-python.outputs.python-path }}", "SOURCE": source}
    return [
        {"id": "traingate-python", "uses": "actions/setup-python@v6", "with": python},
        script("Install traingate", _INSTALL, env),
    ]


def connect(leg: Leg) -> list[Step]:
    if leg.target.backend == "slurm" and "host" in leg.node.entries:
        name, run, variables = "Set up SSH", _SSH, SSH_VARIABLES
    elif leg.target.backend == "kubernetes":
        name, run, variables = "Set up the cluster's credentials", _CLUSTER, CLUSTER_VARIABLES
    else:
        return []
    return [script(name, run, {key: value for key, value in leg.ci.env.items() if key in variables})]


def folder_of(leg: Leg) -> str:
    return f'"$RUNNER_TEMP/traingate/runs/{leg.id}/$GITHUB_RUN_ATTEMPT"'


def cancel(leg: Leg, when: str | None, env: dict[str, str] | None = None) -> Step:
    folder = folder_of(leg)
    return script(
        "Cancel what still runs", f"if [ -d {folder} ]; then\n  exec traingate cancel {folder}\nfi\n", env, when
    )


def upload(name: str, path: str) -> Step:
    settings = {"name": name, "path": path, "include-hidden-files": True}
    return {
        "name": "Keep the reports and logs",
        "if": "always()",
        "uses": "actions/upload-artifact@v6",
        "with": settings,
    }


def upload_runs(name: str) -> Step:
    """A run lies in LEG/ATTEMPT of its artifact, so that all artifacts can be unpacked into one folder."""
    return upload(name, _RUNS)


def download(path: str, **which: object) -> Step:
    return {"uses": "actions/download-artifact@v7", "with": {**which, "path": path}}


def merge(prefix: str) -> list[Step]:
    fetch = download(_RUNS, **{"pattern": f"{prefix}-run-*", "merge-multiple": True})
    planned = "needs.plan.result == 'success'"
    return [
        {"if": planned, **fetch},
        script("Merge the legs", _MERGE, {"LEGS": "${{ needs.plan.outputs.legs }}"}, f"always() && {planned}"),
        upload(f"{prefix}-report-${{{{ github.run_attempt }}}}", "${{ runner.temp }}/traingate/report"),
        script(
            "Check that every job ended well",
            _ALL_ENDED_WELL,
            {"RESULTS": "${{ join(needs.*.result, ' ') }}"},
            "always()",
        ),
    ]
