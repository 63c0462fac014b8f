"""`run` and its flags, `list`, `logs` and `init`."""

import json
import resource
import subprocess
import sys

import pytest

import traingate
from tests.support.project import wait_until

TRAINS = "echo 'step 1 loss 2.0'"


def test_the_example_passes_and_its_silent_bug_is_caught(project):
    assert project.cli("init", "--example").code == 0
    healthy = project.run()
    assert (healthy.code, healthy.statuses) == (0, {"train": "passed", "overfit": "passed"})
    reports = {"result.json", "junit.xml", "sitrep.json", "badge.json", "summary.md", "report.html"}
    assert reports <= {path.name for path in healthy.folder.iterdir()}

    bugged = project.run("train", "--set", "env.BUG=unshifted-labels")
    assert (bugged.code, bugged.test["status"], bugged.test["exit_code"]) == (1, "failed", 0)
    assert bugged.test["rerun"] == "traingate run train --set env.BUG=unshifted-labels"


def test_init_overwrites_nothing(project):
    mine = project.write("train.py", "mine\n")
    assert project.cli("init", "--example").code == 2
    assert [(path, path.read_text()) for path in project.root.iterdir()] == [(mine, "mine\n")]
    assert project.cli("init").code == 0
    assert project.cli("list", "--json").tests["train"]["selected"]


def test_help_imports_nothing_heavy():
    code = "import sys, traingate.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"numpy", "scipy", "msgspec", "rich", "jinja2", "asyncio", "ruamel", "yaml", "psutil"}


def test_needs_orders_tests_shares_scratch_and_skips_after_a_failure(project):
    project.suite(f"""
        tests:
          resume: {{needs: [save], run: 'cat "$TRAINGATE_SCRATCH/checkpoint"'}}
          save: {{run: "{TRAINS} | tee \\"$TRAINGATE_SCRATCH/checkpoint\\""}}
          alone: {{run: "test ! -e \\"$TRAINGATE_SCRATCH/checkpoint\\"; {TRAINS}"}}
          broken: {{run: exit 4}}
          after: {{needs: [broken], run: touch ran}}
    """)
    ran = project.run()
    assert ran.statuses == dict.fromkeys(("resume", "save", "alone"), "passed") | {
        "broken": "failed",
        "after": "skipped",
    }
    assert not (project.root / "ran").exists()
    assert not list(project.root.rglob("checkpoint"))


def test_repeats_vary_the_seed_only_when_asked(project):
    script = 'echo "step 1 loss 1$TRAINGATE_SEED"'
    project.suite({"tests": {"fixed": {"run": script}, "vary": {"run": script, "seeds": "vary"}}})
    tests = project.run("--repeat", 3).json["tests"]
    losses = {name: [t["metrics"]["loss"]["median"] for t in tests if t["name"] == name] for name in ("fixed", "vary")}
    assert losses == {"fixed": [10, 10, 10], "vary": [10, 11, 12]}
    assert len({test["log"] for test in tests}) == 6


def test_tests_take_turns_unless_jobs_is_given(project):
    script = f"mkdir busy; sleep 0.1; rmdir busy; {TRAINS}"
    project.suite({"tests": {"t": {"matrix": {"n": [1, 2, 3]}, "run": script}}})
    assert project.run().code == 0


def test_fail_fast_stops_what_runs_and_starts_no_more(project):
    tests = {
        "long": {"run": "touch started; sleep 600"},
        "bad": {"run": "until [ -e started ]; do sleep 0.05; done; exit 1"},
        "later": {"run": TRAINS},
    }
    project.suite({"tests": tests})
    ran = project.run("--fail-fast", "--jobs", 2)
    assert (ran.code, ran.statuses) == (1, {"long": "cancelled", "bad": "failed", "later": "skipped"})


def test_dry_run_prints_the_script_and_starts_nothing(project):
    project.suite({"tests": {"t": {"run": "touch ran", "secrets": ["TOKEN"]}}})
    ran = project.cli("run", "--dry-run")
    assert (ran.code, "touch ran" in ran.out) == (0, True)
    assert [path.name for path in project.root.iterdir()] == ["traingate.yaml"]


@pytest.mark.parametrize(
    ("flags", "env", "status", "code"),
    [
        ((), {}, "skipped", 0),
        (("--no-skips",), {}, "error", 3),
        ((), {"CI": "true"}, "error", 3),
        (("--arch", "cpu"), {"CI": "true"}, "skipped", 0),
    ],
)
def test_a_vanished_accelerator_is_no_skip_in_ci(project, flags, env, status, code):
    project.suite({"tests": {"any": {"run": TRAINS}, "gpu": {"run": TRAINS, "arch": ["tpu"]}}})
    ran = project.run(*flags, env=env)
    assert (ran.code, ran.statuses) == (code, {"any": "passed", "gpu": status})


@pytest.mark.parametrize(("keys", "status"), [({}, "error"), ({"arch": "cpu"}, "skipped")])
def test_a_cluster_that_does_not_state_its_arch_skips_no_accelerator_test_in_ci(project, keys, status):
    tests = {"gpu": {"run": TRAINS, "arch": ["cuda"]}}
    project.suite({"targets": {"hpc": {"backend": "slurm", **keys}}, "tests": tests})
    assert project.run("--target", "hpc", env={"CI": "true"}).statuses == {"gpu": status}


@pytest.mark.parametrize(("flags", "code"), [((), 2), (("--arch", "cuda"), 0), (("--set", "devices=0"), 0)])
def test_a_clusters_gpus_never_get_the_cpu_lock_by_default(project, flags, code):
    project.write("empty.in", "")
    environments = {"e": {"requirements": "empty.in", "constraints": {"cuda": "empty.in"}}}
    tests = {"t": {"run": TRAINS, "devices": 1, "environment": "e"}}
    project.suite({"targets": {"hpc": {"backend": "slurm"}}, "environments": environments, "tests": tests})
    ran = project.cli("run", "--target", "hpc", "--dry-run", *flags)
    assert (ran.code, "Give the target an `arch`" in ran.err) == (code, bool(code))


def test_a_command_can_borrow_a_target_of_the_suite_and_starts_where_it_was_typed(project):
    project.suite({"targets": {"big": {"backend": "local", "data_dir": "store"}}, "tests": {"t": {"run": "exit 1"}}})
    inner = project.write("inner/train.sh", f'echo "$TRAINGATE_CACHE"; {TRAINS}').parent
    ran = project.run("--target", "big", "--", "bash", "train.sh", cwd=inner)
    assert (ran.code, ran.log().splitlines()[0]) == (0, str(project.root / "store"))


def test_a_closed_pipe_does_not_end_the_run(project):
    process = project.start(
        "run", "--out", "out", "--", "bash", "-c", f"seq 100000; {TRAINS}", stdout=subprocess.DEVNULL
    )
    process.stderr.close()
    assert process.wait() == 0
    process.stderr = None
    assert json.loads((project.root / "out/result.json").read_text())["status"] == "passed"


def test_what_setup_prints_is_in_the_log_but_is_no_evidence_of_training(project):
    tests = {
        "idle": {"setup": TRAINS, "run": "true"},
        "real": {"setup": "echo ready, loss nan", "run": TRAINS, "checks": {"log": {"contains": ["ready"]}}},
        "broken": {"setup": "python -c 'import no_such_package'", "run": TRAINS},
    }
    project.suite({"tests": tests})
    ran = project.run()
    assert ran.statuses == {"idle": "error", "real": "passed", "broken": "failed"}
    assert ran.tests["broken"]["diagnosis"]["cause"] == "dependency"


def test_a_bad_place_for_artifacts_stops_a_run_and_doctor_but_not_a_dry_run(project):
    project.suite({"targets": {"local": {"artifacts": "ftp://place"}}, "tests": {"t": {"run": TRAINS}}})
    assert [project.cli(*command).code for command in (["run"], ["doctor"], ["run", "--dry-run"])] == [2, 3, 0]


def test_detach_is_refused_on_this_machine(project):
    project.suite({"tests": {"t": {"run": "touch ran"}}})
    ran = project.cli("run", "--detach")
    assert (ran.code, "--detach" in ran.err, (project.root / "ran").exists()) == (2, True, False)


def test_only_the_infrastructure_gets_a_second_try_and_every_attempt_is_kept(project):
    once = 'mkdir "$TRAINGATE_OUTPUT/only-if-empty"; [ -e $1 ] || { touch $1; echo "$2"; exit 1; }'

    def failing_once(name, line, **keys):
        return {"run": ["bash", "-ec", f"{once}; {TRAINS}", "-", name, line], **keys}

    ecc = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    tests = {
        "hardware": failing_once("a", ecc),
        "no-retries": failing_once("b", ecc, retries=0),
        "bug": failing_once("c", "ValueError: bad shape"),
        "asked": failing_once("d", "torch.OutOfMemoryError: CUDA out of memory.", retry_on=["device_oom"]),
        "nan": failing_once("e", f"step 1 loss nan\n{ecc}"),
    }
    project.suite({"tests": tests})
    ran = project.run("--jobs", 5)
    assert {name: (test["status"], test["attempts"]) for name, test in ran.tests.items()} == {
        "hardware": ("passed", 2),
        "no-retries": ("error", 1),
        "bug": ("failed", 1),
        "asked": ("passed", 2),
        "nan": ("failed", 1),
    }
    (first,) = ran.tests["hardware"]["earlier_attempts"]
    assert (first["diagnosis"]["cause"], (ran.folder / first["log"]).read_text()) == ("hardware", ecc + "\n")
    assert project.cli("logs", "hardware").out == f"{ecc}\n==> hardware, attempt 2 <==\nstep 1 loss 2.0\n"


def test_logs_follows_a_running_test_to_its_end(project):
    project.suite({"tests": {"t": {"run": f"{TRAINS}; until [ -e go ]; do sleep 0.05; done; echo last"}}})
    running = project.start("run")
    wait_until(lambda: project.live_log("t"))
    following = project.start("logs", "--follow")
    assert following.stdout.readline() == "step 1 loss 2.0\n"
    project.write("go", "")
    assert (project.finish(following).out, project.finish(running).code) == ("last\n", 0)
    assert "Did you mean 't'" in project.cli("logs", "tt").err


def test_two_runs_at_once_do_not_disturb_each_other(project):
    meet = 'touch "$ME"; until [ -e 1 ] && [ -e 2 ]; do sleep 0.05; done; echo "step 1 loss $ME"'
    project.suite({"tests": {"t": {"run": meet}}})
    runs = [project.start("run", "--json", env={"ME": me}) for me in "12"]
    assert [project.finish(run).log() for run in runs] == ["step 1 loss 1\n", "step 1 loss 2\n"]


def test_an_unwritable_out_is_a_clear_error_and_starts_nothing(project):
    project.write("file", "")
    ran = project.cli("run", "--out", "file/run", "--", "touch", "ran")
    assert (ran.code, "file/run" in ran.err, (project.root / "ran").exists()) == (3, True, False)


def test_a_full_disk_stops_the_job_with_no_verdict(project):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    ran = project.run("--", "bash", "-c", f"{TRAINS}; seq 200000; sleep 600", preexec_fn=small_disk)
    assert (ran.code, ran.test["status"]) == (3, "error")
    assert "can't write" in ran.test["reason"]


def test_a_secret_split_between_reads_is_masked(project):
    script = f'printf %s "${{TOKEN:0:6}}"; sleep 0.3; echo "${{TOKEN:6}}"; {TRAINS}; echo "ValueError: $TOKEN"; exit 1'
    project.suite({"tests": {"t": {"run": script, "secrets": ["TOKEN"], "processes": 2}}})
    ran = project.run(env={"TOKEN": "hunter2-and-more"})
    assert "] ***\n" in ran.log()
    written = b"".join(path.read_bytes() for path in project.root.rglob("*") if path.is_file()).decode(errors="replace")
    assert "hunter" not in ran.out + ran.err + written


def test_binary_output_and_odd_arguments_are_kept_as_they_are(project):
    ran = project.run("--", "bash", "-c", rf"printf '\0\377\036x%s\n' $1; {TRAINS}", "-", "${{x}}")
    assert ran.code == 0
    assert (ran.folder / ran.test["log"]).read_bytes() == b"\0\xff\x1ex${{x}}\nstep 1 loss 2.0\n"


def test_the_python_functions_return_what_the_commands_print(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    project.suite({"tests": {"t": {"run": TRAINS}}})
    result = traingate.run("t", overrides={"checks.loss.final_below": 1.5}, out="out")
    assert (result.status, result.exit_code, result.tests[0].metrics["loss"].last) == ("failed", 1, (1, 2.0))
    assert json.loads((project.root / "out/result.json").read_text())["id"] == result.id
    assert traingate.check(project.root / "out" / result.tests[0].log).status is traingate.Status.PASSED
    assert capsys.readouterr() == ("", "")
    with pytest.raises(traingate.TraingateError, match="nope"):
        traingate.run("nope")
    assert not result
    assert traingate.run("t")


@pytest.mark.parametrize("name", ["TARGET", "ARCH", "EXCLUDE", "FILE"])
def test_the_variables_apply_to_the_python_function_too(project, monkeypatch, name):
    monkeypatch.chdir(project.root)
    project.suite({"tests": {"t": {"run": TRAINS}}})
    monkeypatch.setenv(f"TRAINGATE_{name}", "absent")
    with pytest.raises(traingate.TraingateError, match="absent"):
        traingate.run()


@pytest.mark.parametrize("command", ["run --against", "run --out", "wait", "cancel"])
def test_an_unset_variable_in_place_of_a_value_is_refused(project, command):
    project.suite({"tests": {"t": {"run": TRAINS}}})
    ran = project.cli(*command.split(), "")
    assert (ran.code, "it is empty" in ran.err) == (2, True)
