import json
import os
import subprocess

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from tests.support.pipelines import PIPELINES
from tests.support.suites import commit, load, refusal
from traingate.cli.commands.workflow import workflow
from traingate.model.errors import UsageError
from traingate.suite.workflow import WorkflowOptions, write_workflow


def generated(folder, suite, **options):
    text = write_workflow(load(folder, PIPELINES.get(suite, suite)), WorkflowOptions(**options)).text
    return YAML(typ="safe", pure=True).load(text)


def step(job, name):
    (found,) = (one for one in job["steps"] if one.get("name", "").startswith(name))
    return found


def test_triggers_are_the_suites_less_the_keys_that_github_lacks(tmp_path):
    suite = """
        on:
          pull_request: {branches: main, paths-ignore: [docs/**], labels: [gpu], select: a}
          schedule: [{cron: 0 4 * * *, select: a}, {cron: 0 4 * * *}]
          workflow_dispatch: {select: a, inputs: {fast: {type: boolean, default: true}, py: {default: 3.10}}}
          merge_group:
        tests: {a: {run: x, tags: a}}
    """
    types = ["opened", "synchronize", "reopened", "labeled"]
    assert generated(tmp_path, suite)["on"] == {
        "pull_request": {"branches": ["main"], "paths-ignore": ["docs/**"], "types": types},
        "schedule": [{"cron": "0 4 * * *"}],
        "workflow_dispatch": {
            "inputs": {"fast": {"type": "boolean", "default": True}, "py": {"type": "string", "default": "3.10"}}
        },
        "merge_group": None,
    }


def test_each_target_with_ci_is_a_leg_with_its_runner_and_arch(tmp_path):
    document = generated(tmp_path, "milabench")
    assert list(document["jobs"]) == ["plan", "test-cuda", "test-rocm", "verdict"]
    rocm = document["jobs"]["test-rocm"]
    assert rocm["runs-on"] == ["self-hosted", "x64"]
    assert rocm["strategy"] == {"fail-fast": False, "matrix": {"include": [{"target": "rocm", "arch": "rocm"}]}}
    assert rocm["env"]["TRAINGATE_EXCLUDE"] == "unsupported-rocm"
    assert document["jobs"]["verdict"]["needs"] == ["plan", "test-cuda", "test-rocm"]
    assert document["permissions"] == {"contents": "read"}
    assert document["concurrency"]["cancel-in-progress"] is True


def test_a_secret_reaches_only_the_step_that_needs_it(tmp_path):
    document = generated(tmp_path, "jax-toolbox")
    job = document["jobs"]["test-cluster"]
    assert step(job, "Run the tests")["env"]["REGISTRY_TOKEN"] == "${{ secrets.GITHUB_TOKEN }}"
    assert step(job, "Set up SSH")["env"]["SSH_PRIVATE_KEY"] == "${{ secrets.CLUSTER_KEY }}"
    assert json.dumps(document).count("secrets.") == 2
    assert job["env"]["LOGIN_HOST"] == "${{ vars.LOGIN_HOST }}"
    assert job["permissions"] == {"contents": "read", "packages": "read"}


def test_a_leg_gets_neither_the_tests_nor_the_secrets_of_another(tmp_path):
    suite = """
        targets: {a: {arch: cuda, ci: {}}, b: {arch: tpu, ci: {}}}
        tests:
          anywhere: {run: x}
          pinned: {run: x, target: b, secrets: B, matrix: {n: [1, 2]}}
          gpu: {run: x, arch: cuda, secrets: A}
    """
    jobs = generated(tmp_path, suite)["jobs"]
    assert [list(step(jobs[leg], "Run the tests")["env"]) for leg in ("test-a", "test-b")] == [["A"], ["B"]]
    assert [jobs[leg]["env"].get("TRAINGATE_EXCLUDE") for leg in ("test-a", "test-b")] == ["pinned", None]


@pytest.mark.parametrize(
    ("target", "options", "guarded"),
    [
        ("{ci: {runs_on: [self-hosted]}}", {}, True),
        ("{ci: {runs_on: ubuntu-22.04-gpu}}", {}, True),
        ("{ci: {runs_on: {group: gpu}}}", {}, True),
        ("{backend: slurm, ci: {runs_on: ubuntu-latest}}", {}, True),
        ("{ci: {runs_on: ubuntu-24.04}}", {}, False),
        ("{ci: {runs_on: [self-hosted]}}", {"allow_forks": True}, False),
    ],
)
def test_a_fork_does_not_reach_your_hardware_by_default(tmp_path, target, options, guarded):
    job = generated(tmp_path, f"targets: {{t: {target}}}\ntests: {{a: {{run: x}}}}", **options)["jobs"]["test-t"]
    assert ("head.repo.full_name == github.repository" in job["if"]) == guarded


def test_signals_reach_traingate_and_what_follows_runs_after_a_failure(tmp_path):
    job = generated(tmp_path, "optimum-neuron")["jobs"]["test-local"]
    assert job["steps"][1] == {"run": "./ci/install-neuron-runtime"}
    assert step(job, "Run the tests")["run"].startswith("exec traingate run --event")
    assert (step(job, "Cancel")["if"], step(job, "Keep")["if"]) == ("cancelled() || failure()", "always()")


def test_no_two_artifacts_share_a_name_even_when_targets_nearly_do(tmp_path):
    suite = "targets: {a b: &t {backend: slurm, ci: {}}, a-b: *t, A.B: *t, 猫: *t}\ntests: {a: {run: x}}"
    steps = [one for job in generated(tmp_path, suite, split=True)["jobs"].values() for one in job["steps"]]
    names = [one["with"]["name"] for one in steps if "upload-artifact" in one.get("uses", "")]
    assert len(names) == len(set(names)) == 9
    assert all(name.endswith("${{ github.run_attempt }}") for name in names)


def test_a_suite_in_a_subfolder_is_named_from_the_repositorys_root(tmp_path):
    commit(tmp_path, "ci/keep")
    assert generated(tmp_path / "ci", "torchprime")["env"] == {"TRAINGATE_FILE": "ci/traingate.yaml"}


@pytest.mark.parametrize(
    ("suite", "options", "words"),
    [
        ("targets: {t: {ci: {runs_on: gpu}}}\ntests: {a: {run: x, devices: 1}}", {}, "Give it an `arch`"),
        ("tests: {a: {run: x, arch: cuda}}", {}, "no test could run"),
        ("on: pull_request_target\ntests: {a: {run: x}}", {}, "Use pull_request"),
        ("tests: {a: {run: x}}", {"split": True}, "slurm or kubernetes"),
        ("targets: {t: {backend: slurm, ci: {}}}\ntests: {a: {run: x, stop_after: 5}}", {"split": True}, "stop_after"),
        ("targets: {t: {ci: {env: {TRAINGATE_EXCLUDE: slow}}}}\ntests: {a: {run: x}}", {}, "no test or tag 'slow'"),
    ],
)
def test_a_workflow_that_could_not_do_its_job_is_refused(tmp_path, suite, options, words):
    assert words in refusal(generated, tmp_path, suite, **options)


@pytest.mark.parametrize(
    ("event", "code", "printed"),
    [
        ("schedule", 0, "legs=test-a test-b\ntest-a=true\ntest-b=true\n"),
        ("workflow_dispatch", 0, "legs=test-b\ntest-a=false\ntest-b=true\n"),
        ("issues", 0, "legs=\ntest-a=false\ntest-b=false\n"),
        ("release", 5, ""),
    ],
)
def test_only_legs_with_tests_run_and_tests_with_no_leg_are_not_green(tmp_path, event, code, printed):
    suite = load(
        tmp_path,
        """
        on: {schedule: [{cron: 0 4 * * *}], workflow_dispatch: {select: tpu}, release: {select: hpu}}
        targets: {a: {backend: slurm, host: "${{ env.UNSET }}", arch: cuda, ci: {}}, b: {arch: tpu, ci: {}}}
        tests:
          a: {run: x, matrix: {on: [cuda, tpu, hpu]}, arch: "${{ matrix.on }}", tags: "${{ matrix.on }}"}
        """,
    )
    (tmp_path / "event.json").write_text('{"action": "published"}')
    env = {"GITHUB_EVENT_NAME": event, "GITHUB_EVENT_PATH": str(tmp_path / "event.json")}
    ran = CliRunner().invoke(workflow, ["-f", str(suite.path), "--legs"], env=env)
    assert (ran.exit_code, ran.stdout) == (code, printed)


def test_the_ssh_step_gives_ssh_the_key_and_the_host_and_touches_no_home(tmp_path):
    script = step(generated(tmp_path, "jax-toolbox")["jobs"]["test-cluster"], "Set up SSH")["run"]
    folder = tmp_path / "runner temp" / "traingate"
    (folder / "bin").mkdir(parents=True)
    (tmp_path / "ssh").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "RUNNER_TEMP": str(folder.parent), "SSH_KNOWN_HOSTS": "login key"}
    assert subprocess.run(["bash", "-ec", script], env=env | {"SSH_PRIVATE_KEY": ""}, capture_output=True).returncode
    subprocess.run(["bash", "-ec", script], env=env | {"SSH_PRIVATE_KEY": "one\ntwo"}, check=True)
    assert ((folder / "key").read_text(), (folder / "key").stat().st_mode & 0o777) == ("one\ntwo\n", 0o600)
    arguments = subprocess.check_output([folder / "bin/ssh", "a b"], text=True).splitlines()
    assert arguments == ["-i", f"{folder}/key", "-o", f'UserKnownHostsFile="{folder}/known_hosts"', "a b"]


def test_cancel_step_has_the_secrets_that_it_must_mask_before_the_upload(tmp_path):
    suite = """
        targets: {box: {backend: local, arch: cpu, ci: {runs_on: ubuntu-latest}}}
        tests: {a: {run: x, secrets: [TOKEN]}}
    """
    assert step(generated(tmp_path, suite)["jobs"]["test-box"], "Cancel")["env"] == {"TOKEN": "${{ secrets.TOKEN }}"}


TWO_LEGS = """
targets:
  gpu: {arch: cuda, ci: {runs_on: self-hosted}}
  host: {arch: cpu, ci: {}}
  hpc: {backend: slurm}
tests:
  tokenize: {arch: cpu, target: host, run: x}
  smoke: {target: gpu, run: x}
"""


def test_a_test_that_cannot_run_on_its_own_leg_is_refused(tmp_path):
    suite = load(tmp_path, TWO_LEGS + "  llama: {target: gpu, needs: tokenize, run: x}\n")
    with pytest.raises(UsageError, match=r"traingate.yaml:\d+: 'llama' would never run in CI"):
        write_workflow(suite, WorkflowOptions())


def test_tests_that_ci_would_leave_out_or_run_elsewhere_are_named(tmp_path):
    suite = load(tmp_path, TWO_LEGS + "  pods: {arch: tpu, run: x}\n  large: {target: hpc, run: x}\n")
    assert write_workflow(suite, WorkflowOptions(install="x")).notes == [
        "No leg runs 'pods'.",
        "'large' will run on every leg, and not on 'hpc', which has no `ci`.",
    ]
