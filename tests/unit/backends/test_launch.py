"""The launch script as a cluster runs it, with one pipe for all ranks, and the decoding of what it prints."""

import os
import signal
import subprocess
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traingate.backends.launch import launch_script
from traingate.backends.stream import Mark, StreamDecoder
from traingate.model.job import Job
from traingate.model.launch import Launch, Output
from traingate.model.target import SlurmTarget
from traingate.runner.log import LogJoiner
from traingate.runner.masking import Masker

ID = "tg-test-1"


@pytest.fixture
def start(tmp_path):
    def start(node=0, **keys):
        launch = Launch(ID, Job(name="t", **keys), tmp_path, tmp_path, "s")
        folders = {f"TRAINGATE_{name}": str(tmp_path / name) for name in ("OUTPUT", "SCRATCH", "CACHE")}
        env = {"TRAINGATE_MASTER_ADDR": "n1", "TRAINGATE_MASTER_PORT": "2000", "TRAINGATE_NODE_RANK": str(node)}
        script = ["bash", "-c", launch_script(launch)]
        return subprocess.Popen(script, cwd=tmp_path, env=os.environ | folders | env, stdout=subprocess.PIPE)

    return start


def decode(chunks, secrets=()):
    decoder, joiner, marks, log = StreamDecoder(ID), LogJoiner(Masker(secrets), 1), [], b""
    for piece in (*(piece for chunk in chunks for piece in decoder.feed(Output(chunk))), *decoder.finish()):
        if isinstance(piece, Mark):
            marks.append(f"{piece.kind} {piece.detail}".strip())
        else:
            log += joiner.add(piece)
    return (log + b"".join(joiner.finish())).decode(), marks


def finish(process, secrets=()):
    return *decode([process.communicate()[0]], secrets), process.returncode


def test_ranks_of_a_later_node_get_torchruns_variables(start):
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT JAX_COORDINATOR_ADDRESS"
    log, marks, code = finish(start(node=1, nodes=2, processes=2, run="echo $" + names.replace(" ", " $")))
    assert sorted(log.splitlines()) == ["[rank 2] 2 0 4 2 n1 2000 n1:2000", "[rank 3] 3 1 4 2 n1 2000 n1:2000"]
    assert (marks, code) == (["ranks 4", "started", "exit 0"], 0)


def test_long_and_unfinished_lines_of_ranks_come_out_whole_and_masked(start):
    script = 'printf "%0898d hunter2 %03000d\\n" 0 0; printf "a\\rb\\r\\n\\nlast"'
    log, _, _ = finish(start(processes=2, run=script), ["hunter2"])
    for rank in ("[rank 0] ", "[rank 1] "):
        lines = [line.removeprefix(rank) for line in log.splitlines() if line.startswith(rank)]
        assert lines == [f"{0:0898} *** {0:03000}", "a", "b", "", "last"]


def test_a_progress_bar_is_passed_on_before_its_line_ends(start):
    with start(processes=2, run="printf 'loss=nan\\r'; sleep 600") as process:
        assert any(b"loss=nan" in line for line in process.stdout)
        process.terminate()
        assert (process.stdout.read().endswith(b"exit 143\n"), process.wait()) == (True, 143)


def test_the_first_failure_is_the_exit_code_even_if_a_rank_ignores_the_stop(start):
    script = 'if [ $RANK = 0 ]; then trap "" TERM; touch up; sleep 600; fi; until [ -e up ]; do sleep .05; done; exit 5'
    _, marks, code = finish(start(processes=2, run=script))
    assert (marks[2:], code) == (["failed 1 5", "exit 5"], 5)


@pytest.mark.parametrize(("script", "code"), [("trap '' TERM; kill 0", 0), ("[ $RANK = 0 ] || kill 0; sleep 600", 143)])
def test_a_rank_may_signal_its_own_process_group(start, tmp_path, script, code):
    process = start(processes=2, run=f"echo up; until [ -e go ]; do sleep 0.05; done; {script}")
    ups = (line for line in process.stdout if line.endswith(b"] up\n"))
    assert len(list(islice(ups, 2))) == 2  # the ranks' labellers have set their traps by now
    (tmp_path / "go").touch()
    assert finish(process)[2] == code


def test_a_daemon_that_holds_the_pipe_does_not_hold_the_job(start, tmp_path):
    try:
        log, _, code = finish(start(processes=2, run="setsid sleep 600 & echo $! >> pids; echo done"))
    finally:
        for pid in (tmp_path / "pids").read_text().split():
            os.kill(int(pid), signal.SIGKILL)
    assert (sorted(log.splitlines()), code) == (["[rank 0] done", "[rank 1] done"], 0)


def test_copies_are_independent_and_each_sees_one_device(start):
    script = '[ $TRAINGATE_COPY = 0 ] || sleep 0.3; echo "$CUDA_VISIBLE_DEVICES ${RANK-none}"; [ $TRAINGATE_COPY = 1 ]'
    log, marks, code = finish(
        start(copies="per_device", devices=2, arch="cuda", env={"CUDA_VISIBLE_DEVICES": "5,7"}, run=script)
    )
    assert sorted(log.splitlines()) == ["[rank 0] 5 none", "[rank 1] 7 none"]
    assert ("failed 0 1" in marks, code) == (True, 1)


def test_a_job_on_a_cluster_ends_itself_at_its_timeout(start):
    _, marks, code = finish(start(target=SlurmTarget(), timeout=0.1, run="sleep 600"))
    assert ("timeout" in marks, code) == (True, 143)


def test_a_missing_cwd_is_a_failed_setup(start):
    log, marks, _ = finish(start(cwd="nowhere", run="echo ran"))
    assert ("nowhere" in log, "ran\n" in log, marks) == (True, False, ["setup-failed", "exit 1"])


STREAM = f"set\x1eup\x1e{ID} ranks 2\n[rank 1+] a\n[rank 0] b\n\x1e{ID} note n\n[rank 1] c\n\x1e{ID} exit 0\n".encode()


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, len(STREAM))))
def test_any_split_of_the_output_decodes_alike(cuts):
    ends = [0, *sorted(cuts), len(STREAM)]
    chunks = [STREAM[start:end] for start, end in zip(ends, ends[1:], strict=False)]  # noqa: RUF007
    assert decode(chunks) == ("set\x1eup\n[rank 0] b\n[rank 1] ac\n", ["ranks 2", "note n", "exit 0"])
