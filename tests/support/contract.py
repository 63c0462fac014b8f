"""What every backend promises. A backend's tests inherit `BackendContract` and give it three fixtures:

- `target`: the target's keys in a suite file.
- `backend_env`: variables that traingate needs to reach it.
- `leftovers`: a function that lists what is still on the target. It must be empty after a run.

The jobs need only bash, busybox's tools and `python3`.
"""

import signal

import pytest

from tests.support.project import Project, wait_until

SECRET = "s3cr3t 'quoted\" $HOME #,token"
ODD_TEXT = "a 'b' \"c\" $HOME $(id) $$ `id` #d, \\e ü\nsecond line"
LOSSES = 'for step in 1 2 3; do echo "step $step loss 0.$((10 - step))"; done'
FOREVER = "sleep 600"

RENDEZVOUS = """
import os, socket, time
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    with socket.create_server(("", address[1])) as server:
        print("met", sorted(int(server.accept()[0].recv(9)) for _ in range(world - 1)))
else:
    for _ in range(1200):
        try:
            socket.create_connection(address).sendall(b"%d" % rank)
            break
        except OSError:
            time.sleep(0.1)
print(f"I am {rank} of {world}, local {os.environ['LOCAL_RANK']}")
print("step 1 loss 0.5")
"""
HANG = """
import time
def wait_for_a_peer():
    while True:
        print("still alive")
        time.sleep(0.2)
print("step 1 loss 2.0")
wait_for_a_peer()
"""

TESTS = {
    "trains": {
        "cwd": "sub dir",
        "setup": 'echo ready > "$TRAINGATE_OUTPUT/from setup"',
        "env": {"ODD": ODD_TEXT},
        "secrets": ["TOKEN"],
        "run": f"""
            cat shipped.txt "$TRAINGATE_OUTPUT/from setup"
            mkdir "$TRAINGATE_OUTPUT/deep"
            printf %s "$ODD" > "$TRAINGATE_OUTPUT/deep/odd.txt"
            echo "token=$TOKEN length=${{#TOKEN}}" | tee "$TRAINGATE_OUTPUT/token.txt"
            echo "seed=$TRAINGATE_SEED nodes=$TRAINGATE_NNODES node=$TRAINGATE_NODE_RANK rank=${{RANK-unset}}" >&2
            test -w "$TRAINGATE_SCRATCH" && test -d "$TRAINGATE_DATA"
            {LOSSES}
        """,
        "checks": {"steps": 3, "files": ["deep/odd.txt"]},
    },
    "exits-3": {"run": f'{LOSSES}; echo kept > "$TRAINGATE_OUTPUT/after.txt"; exit 3'},
    "bad-setup": {"setup": "false\necho setup went on", "run": f"echo test started; {LOSSES}"},
    "ranks": {"processes": 3, "run": ["python3", "-c", RENDEZVOUS]},
    "rank-crashes": {"processes": 2, "run": f'{LOSSES}; if [ "$RANK" = 1 ]; then exit 7; fi; {FOREVER}'},
    "nan": {"run": f"{LOSSES}; echo 'step 4 loss nan'; {FOREVER}"},
    "stalls": {"stall_timeout": "3s", "run": ["python3", "-c", HANG]},
    "times-out": {"timeout": "3s", "run": f"{LOSSES}; {FOREVER}"},
    "enough": {"stop_after": 3, "run": f"{LOSSES}; {FOREVER}"},
}


class BackendContract:
    @pytest.fixture(scope="class")
    @classmethod
    def ran(cls, tmp_path_factory, target, backend_env):
        """One run for all cases, since a job's start costs seconds on a cluster."""
        with Project(tmp_path_factory.mktemp("contract") / "my prøject", backend_env | {"TOKEN": SECRET}) as project:
            project.write("sub dir/shipped.txt", "the tree arrived\n")
            project.suite({"targets": {"there": target}, "tests": TESTS})
            return project.run("--target", "there", "--jobs", len(TESTS), "--set", "retries=0")

    def test_a_job_gets_its_tree_folders_and_variables(self, ran):
        test = ran.tests["trains"]
        assert (test["status"], test["exit_code"], test["attempts"]) == ("passed", 0, 1), ran.log("trains")
        assert ran.log("trains").splitlines()[:2] == ["the tree arrived", "ready"]
        assert "seed=0 nodes=1 node=0 rank=unset" in ran.log("trains")
        assert test["metrics"]["loss"]["last"] == [3, 0.7]

    def test_odd_text_arrives_unchanged(self, ran):
        assert (ran.output("trains") / "deep/odd.txt").read_text() == ODD_TEXT

    def test_a_secret_arrives_and_is_in_nothing_printed_or_written(self, ran):
        assert f"token=*** length={len(SECRET)}" in ran.log("trains")
        assert "s3cr3t" not in ran.out + ran.err
        assert [path for path in ran.root.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []

    def test_a_failure_keeps_its_exit_code_and_output(self, ran):
        assert (ran.tests["exits-3"]["status"], ran.tests["exits-3"]["exit_code"], ran.code) == ("failed", 3, 1)
        assert (ran.output("exits-3") / "after.txt").read_text() == "kept\n"

    def test_a_failed_setup_keeps_the_test_from_starting(self, ran):
        assert ran.tests["bad-setup"]["status"] == "failed"
        assert "setup" in ran.tests["bad-setup"]["reason"]
        assert "went on" not in ran.log("bad-setup")
        assert "test started" not in ran.log("bad-setup")

    def test_ranks_meet_and_their_lines_are_marked(self, ran):
        assert ran.tests["ranks"]["status"] == "passed", ran.log("ranks")
        lines = ran.log("ranks").splitlines()
        assert {"[rank 0] met [1, 2]", *(f"[rank {n}] I am {n} of 3, local {n}" for n in range(3))} <= set(lines)

    def test_the_first_rank_to_fail_stops_the_others(self, ran):
        test = ran.tests["rank-crashes"]
        assert (test["status"], test["exit_code"]) == ("failed", 7)
        assert "rank 1" in test["reason"]

    @pytest.mark.parametrize(("name", "cause"), [("nan", "nan_loss"), ("stalls", "stall"), ("times-out", "time_limit")])
    def test_a_doomed_job_is_ended_with_its_cause(self, ran, name, cause):
        test = ran.tests[name]
        assert (test["status"], test["diagnosis"]["cause"]) == ("failed", cause), test["reason"]

    def test_a_stalled_python_shows_where_it_hung(self, ran):
        assert "in wait_for_a_peer" in ran.log("stalls")

    def test_a_job_that_has_done_enough_is_ended_as_a_success(self, ran):
        assert ran.tests["enough"]["status"] == "passed", ran.tests["enough"]["reason"]

    def test_a_run_leaves_nothing_behind(self, ran, leftovers):
        assert len(ran.tests) == len(TESTS)
        wait_until(lambda: not leftovers(), "the target to be empty", patience=60)

    def test_a_signal_cancels_the_job_and_leaves_nothing(self, tmp_path, target, backend_env, leftovers):
        with Project(tmp_path / "project", backend_env) as project:
            project.suite({"targets": {"there": target}, "tests": {"long": {"run": f"{LOSSES}; {FOREVER}"}}})
            process = project.start("run", "--json", "--target", "there")
            wait_until(lambda: "step 3" in project.live_log("long"), "the job's log")
            assert leftovers()
            process.send_signal(signal.SIGINT)
            ran = project.finish(process)
        assert (ran.code, ran.json["status"], ran.test["status"]) == (130, "cancelled", "cancelled")
        assert (ran.folder / "junit.xml").exists()
        wait_until(lambda: not leftovers(), "the target to be empty", patience=60)
