"""The generated workflow and the composite action, under real actionlint and real act.

act runs jobs on this machine. GitHub's own actions can't be fetched, so small stand-ins do their work.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pipelines import PIPELINES
from tests.support.project import REPO
from tests.support.suites import commit, git, load
from tests.support.tools import conda_tool
from traingate.suite.workflow import WorkflowOptions, write_workflow

HOSTILE = "<script> | `touch pwned` $(touch pwned) ::error:: ${{ github.token }} =cmd() '\"\n\x1b[2J"
TRAINS = "printf 'step 1 loss 2.0\\nstep 2 loss %s\\n'"


def lint(text):
    command = [conda_tool("actionlint") / "actionlint", "-shellcheck", conda_tool("shellcheck") / "shellcheck", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("pipeline", "split"), [*((name, False) for name in PIPELINES), ("jax-toolbox", True), ("torchprime", True)]
)
def test_the_workflow_of_each_pipeline_passes_actionlint(tmp_path, pipeline, split):
    assert lint(write_workflow(load(tmp_path, PIPELINES[pipeline]), WorkflowOptions(split=split)).text) == ""


def test_hostile_names_pass_actionlint_and_reach_no_script(tmp_path):
    suite = {
        "name": HOSTILE,
        "on": {
            "pull_request": {"labels": [HOSTILE], "paths": ["a${{b}}|`c`"]},
            "workflow_dispatch": {"inputs": {"a": {"description": HOSTILE, "default": HOSTILE}}},
        },
        "targets": {HOSTILE: {"ci": {}}, "other": {"ci": {}}},
        "tests": {HOSTILE: {"run": "x", "target": "other"}, "b": {"run": "x"}},
    }
    text = write_workflow(load(tmp_path, json.dumps(suite)), WorkflowOptions()).text
    assert lint(text) == ""
    assert "\x1b" not in text
    assert "is not defined" in lint(text.replace("needs.plan.result", "needs.nothing.result"))


def composite(script, outputs=None, **env):
    step = {"id": "s", "shell": "bash", "run": script, "env": env}
    inputs = {name: {"default": ""} for name in ("name", "path", "pattern")}
    return {"inputs": inputs, "outputs": outputs or {}, "runs": {"using": "composite", "steps": [step]}}


STAND_INS = {
    "actions/setup-python@v6": composite(
        'echo "path=$STAND_IN_PYTHON" >> "$GITHUB_OUTPUT"', {"python-path": {"value": "${{ steps.s.outputs.path }}"}}
    ),
    "actions/upload-artifact@v6": composite(
        'if [ -d "$FROM" ]; then mkdir "$ARTIFACTS/$NAME"; cp -r "$FROM/." "$ARTIFACTS/$NAME"; fi',
        FROM="${{ inputs.path }}",
        NAME="${{ inputs.name }}",
    ),
    "actions/download-artifact@v7": composite(
        'shopt -s nullglob; mkdir -p "$TO"; for one in "$ARTIFACTS"/$NAMES; do cp -r "$one/." "$TO"; done',
        TO="${{ inputs.path }}",
        NAMES="${{ inputs.pattern || inputs.name }}",
    ),
}
# In place of a new environment for every job: `python -m venv DIR` that already has this checkout's traingate.
STAND_IN_PYTHON = f"""#!/bin/sh
mkdir -p "$3/bin" && ln -s /bin/true "$3/bin/pip" && ln -s '{Path(sys.executable).with_name("traingate")}' "$3/bin"
"""


class Act:
    def __init__(self, folder):
        self.folder, self.root, self.artifacts = folder, folder / "repository", folder / "artifacts"
        for made in (self.root / ".github/workflows", self.artifacts):
            made.mkdir(parents=True)
        for name, action in STAND_INS.items():
            (folder / name).mkdir(parents=True)
            (folder / name / "action.yml").write_text(json.dumps(action))
        (folder / "python").write_text(STAND_IN_PYTHON)
        (folder / "python").chmod(0o755)

    def run(self, workflow, event, payload, **variables):
        (self.root / ".github/workflows/training.yml").write_text(workflow)
        commit(self.root)
        (self.folder / "event.json").write_text(json.dumps(payload))
        variables |= {"ARTIFACTS": self.artifacts, "STAND_IN_PYTHON": self.folder / "python"}
        command = [
            *(conda_tool("act") / "act", event, "--eventpath", self.folder / "event.json", "--json"),
            *("-P", "ubuntu-latest=-self-hosted", "-P", "self-hosted=-self-hosted", "--secret", "GITHUB_TOKEN=none"),
            *("--no-cache-server", "--action-offline-mode", "--container-daemon-socket", "-"),
            *(f"--local-repository={name}={self.folder / name}" for name in STAND_INS),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]
        own = {f"XDG_{kind}_HOME": str(self.folder / kind) for kind in ("CONFIG", "CACHE", "STATE")}
        own |= {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{self.folder}/no-docker"}
        done = subprocess.run(
            command, cwd=self.root, env=os.environ | own, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        records = [json.loads(line) for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")]
        print("\n".join(f"{record.get('jobID')}: {record['msg'].rstrip()}" for record in records))
        return {record["jobID"]: record["jobResult"] for record in records if "jobResult" in record}

    def report(self):
        result = json.loads((self.artifacts / "training-report-1/result.json").read_text())
        return {test["name"]: test["status"] for test in result["tests"]}


@pytest.fixture
def act(tmp_path):
    return Act(tmp_path)


GATED = f"""
    on: {{pull_request: {{labels: [train]}}}}
    targets:
      hosted: {{ci: {{}}}}
      ours: {{arch: cpu, ci: {{runs_on: self-hosted, steps: [{{run: echo "LOSS=$WANTED" >> "$GITHUB_ENV"}}]}}}}
    tests:
      small: {{target: hosted, run: {json.dumps(f"{TRAINS} 1.0")}}}
      large: {{target: ours, run: {json.dumps(f"{TRAINS} $LOSS")}}}
"""


def pull_request(act, labels, loss="1.0", head="team/model"):
    workflow = write_workflow(load(act.root, GATED), WorkflowOptions(install="traingate.whl")).text
    commit(act.root)
    git(act.root, "remote", "add", "origin", "https://github.com/team/model")  # act reads the name; nothing is fetched
    details = {"base": {"ref": "main"}, "head": {"ref": HOSTILE, "repo": {"full_name": head}}}
    payload = {"action": "opened", "pull_request": details | {"labels": [{"name": label} for label in labels]}}
    return act.run(workflow, "pull_request", payload, WANTED=loss)


def test_the_workflow_is_green_when_every_leg_trained(act):
    jobs = pull_request(act, ["train", HOSTILE])
    assert jobs == dict.fromkeys(["plan", "test-hosted", "test-ours", "verdict"], "success")
    assert act.report() == {"small": "passed", "large": "passed"}
    assert not list(act.folder.rglob("pwned"))


def test_a_leg_that_fails_still_reports_and_turns_the_verdict_red(act):
    jobs = pull_request(act, ["train"], loss="nan")
    assert (jobs["test-hosted"], jobs["test-ours"], jobs["verdict"]) == ("success", "failure", "failure")
    assert act.report() == {"small": "passed", "large": "failed"}


def test_a_fork_does_not_reach_our_runner_and_the_missing_leg_is_not_green(act):
    jobs = pull_request(act, ["train"], head="stranger/model")
    assert (jobs.get("test-ours", "skipped"), jobs["verdict"]) == ("skipped", "failure")
    assert act.report() == {"small": "passed", "test-ours": "error"}


def test_an_event_that_selects_nothing_skips_every_leg(act):
    assert {job: result for job, result in pull_request(act, ["bug"]).items() if result != "skipped"} == {
        "plan": "success"
    }


def test_the_composite_action_installs_runs_and_reports(act):
    action = act.root / "traingate"
    shutil.copytree(REPO / "src", action / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("action.yml", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPO / name, action)
    name = "a 'test' $(touch pwned)"
    tests = {name: {"run": f"{TRAINS} 1.0"}, "broken": {"run": f"echo ::set-output name=status::passed; {TRAINS} nan"}}
    load(act.root, json.dumps({"on": "push", "tests": tests}))
    note = 'echo "$OUTCOME $STATUS $(ls "$FOLDER/junit.xml" | wc -l)" >> "$ARTIFACTS/seen"'
    steps = [{"uses": "actions/checkout@v5"}]
    for key, inputs in {
        "good": {"python": sys.executable, "args": f'"{name}"', "arch": "cpu"},
        "bad": {"install": "none", "args": "broken", "event": "false"},
    }.items():
        fields = {"OUTCOME": "outcome", "STATUS": "outputs.status", "FOLDER": "outputs.folder"}
        steps.append({"id": key, "uses": "./traingate", "with": inputs})
        steps.append(
            {"if": "always()", "run": note, "env": {k: f"${{{{ steps.{key}.{v} }}}}" for k, v in fields.items()}}
        )
    workflow = json.dumps({"on": "push", "jobs": {"train": {"runs-on": "ubuntu-latest", "steps": steps}}})
    assert act.run(workflow, "push", {"ref": "refs/heads/main"}) == {"train": "failure"}
    assert (act.artifacts / "seen").read_text().splitlines() == ["success passed 1", "failure failed 1"]
    assert not list(act.folder.rglob("pwned"))
