from pathlib import Path

import pytest

from traingate.backends.slurm.poller import Cadence, read_poll
from traingate.backends.slurm.story import Row, Sight, Story
from traingate.model.causes import Cause
from traingate.model.job import Job
from traingate.model.launch import Ended, Output, Queued, Requeued, Started

FROZEN = (Path(__file__).parents[2] / "frozen/slurm-1.log").read_bytes()
BEGAN = "traingate/1 queued 1\ntraingate/1 began 2 0\n"
RUNS = f"{BEGAN}traingate/1 entered 3 0\n"
FORGOTTEN = Row(None)


def ended(code):
    return f"traingate/1 ended 9 {code}\n"


def see(story, journal="", row=None, now=10, **more):
    return list(story.advance(Sight(now, {"slurm.log": journal.encode()}, row, **more)))


def end_of(journal, row, **job):
    story = Story(Job(name="a", **job))
    events = see(story, journal, row)
    return events[-1] if isinstance(events[-1], Ended) else see(story, now=1000)[-1]


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_frozen_journal_is_replayed_turn_by_turn_however_it_is_split(size):
    files = {"slurm.log": FROZEN, "turn-0/log-0": b"first turn", "turn-1/log-0": b"second turn\n"}
    story, events = Story(Job(name="a")), []
    while not (events and isinstance(events[-1], Ended)):
        read = {name: files[name][at : at + size] for name, at in story.offsets.items()}
        more = any(at + size < len(files[name]) for name, at in story.offsets.items())
        events += story.advance(Sight(2000, read, FORGOTTEN, more))
    (middle,) = [index for index, event in enumerate(events) if isinstance(event, Requeued)]
    halves = events[:middle], events[middle:]
    first, second = (b"".join(event.data for event in half if isinstance(event, Output)) for half in halves)
    assert first.startswith(b"first turn\nslurmstepd-n1: error: *** STEP 7.0")
    assert second == b"second turn\n"
    assert events[middle].cause is Cause.PREEMPTED
    assert events[-1] == Ended(3, queued_s=30, ran_s=12.5)
    assert sum(isinstance(event, Started) for event in events) == 2


@pytest.mark.parametrize(
    ("state", "words", "cause"),
    [
        ("TIMEOUT", "", Cause.TIME_LIMIT),
        ("CANCELLED", "", Cause.KILLED),
        ("NODE_FAIL", "", Cause.NODE_FAILURE),
        ("FAILED", "srun: error: Task launch for StepId=4.0 failed on node n2: Socket timed out", Cause.NODE_FAILURE),
        ("FAILED", "error: Detected 1 oom_kill event in StepId=4.0.", Cause.HOST_OOM),
        (None, "error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", Cause.TIME_LIMIT),
        (None, "error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", Cause.PREEMPTED),
        (None, "error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", Cause.KILLED),
        ("FAILED", "error: *** JOB 4 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***", Cause.PREEMPTED),
        (None, "traingate/1 signalled 8", Cause.KILLED),
    ],
)
def test_slurms_word_beats_an_exit_code_of_0(state, words, cause):
    end = end_of(f"{RUNS}{words}\n{ended(0)}", Row(state))
    assert (end.exit_code, end.cause) == (None, cause)


@pytest.mark.parametrize(
    ("journal", "row", "words"),
    [
        (RUNS, FORGOTTEN, "no longer knows the job"),
        (RUNS, Row("COMPLETED", "None"), "did not record how it ended"),
        ("", Row("FAILED", "JobLaunchFailure"), "a disk that all nodes share"),
    ],
)
def test_an_end_that_was_not_recorded_is_unknown(journal, row, words):
    end = end_of(journal, row)
    assert (end.exit_code, end.cause) == (None, None)
    assert words in end.detail


def test_a_last_record_that_a_network_disk_shows_late_is_waited_for():
    story = Story(Job(name="a"))
    assert see(story, RUNS, Row("COMPLETED", "None")) == [Started(7)]
    assert see(story, ended(0), now=40) == [Ended(0, queued_s=2, ran_s=6)]


def test_a_failure_is_not_final_while_slurm_may_still_requeue_it():
    story = Story(Job(name="a"))
    see(story, f"{RUNS}traingate/1 signalled 8\n{ended(143)}", Row("COMPLETING"))
    assert see(story, now=60) == []
    assert [event.cause for event in see(story, row=Row("PENDING", "BeginTime"), now=61)] == [Cause.PREEMPTED]
    assert see(story, row=Row("PENDING", "Resources"), now=62) == [Queued("Resources")]


def test_a_good_end_does_not_wait_for_a_long_epilog():
    story = Story(Job(name="a"))
    assert see(story, RUNS + ended(0), Row("COMPLETING")) == [Started(7)]
    assert see(story, now=14)[-1].exit_code == 0


def test_a_job_that_starts_between_the_question_and_the_read_was_not_requeued():
    story = Story(Job(name="a"))
    assert see(story, RUNS, Row("PENDING", "Priority")) == [Started(7)]
    assert see(story) == []


def test_the_end_waits_for_the_rest_of_the_log():
    story = Story(Job(name="a"))
    assert see(story, RUNS + ended(0), Row("COMPLETED", "None"), more=True) == [Started(7)]
    assert see(story)[-1].exit_code == 0


def test_the_node_that_failed_first_gives_the_exit_code():
    words = "srun: error: n2: task 1: Exited with exit code 3\nsrun: error: n1: task 0: Exited with exit code 143\n"
    assert end_of(f"{RUNS}traingate/1 entered 3 1\n{words}{ended(143)}", Row("FAILED"), nodes=2).exit_code == 3


@pytest.mark.parametrize(("answer", "permanent"), [("401 Unauthorized", True), ("503 Service Unavailable", False)])
def test_a_failed_pull_is_permanent_only_where_the_registry_says_no(answer, permanent):
    words = f"""\
slurmstepd: error: pyxis: child 404 failed with error code: 1
slurmstepd: error: pyxis:     [ERROR] URL https://r.example/v2/a returned error code: {answer}
"""
    end = end_of(BEGAN + words + ended(1), Row("FAILED"), image="r.example/a")
    assert (end.cause, end.permanent) == (Cause.IMAGE_PULL, permanent)
    assert end.detail.endswith(f"started: URL https://r.example/v2/a returned error code: {answer}")


@pytest.mark.parametrize(
    ("reason", "hopeless"),
    [
        ("QOSMaxWallDurationPerJobLimit", True),
        ("QOSMaxGRESPerJob", True),
        ("AssocMaxNodePerJobLimit", True),
        ("QOSMinGRES", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("QOSMaxGRESPerUser", False),
        ("AssocGrpCpuLimit", False),
        ("InvalidAccount", False),
        ("ReqNodeNotAvail, Reserved for maintenance", False),
    ],
)
def test_only_limits_on_the_request_itself_are_hopeless(reason, hopeless):
    (event,) = see(Story(Job(name="a")), row=Row("PENDING", reason))
    assert isinstance(event, Ended if hopeless else Queued)


def test_with_several_partitions_one_limit_is_not_hopeless():
    story = Story(Job(name="a"), one_partition=False)
    assert see(story, row=Row("PENDING", "PartitionTimeLimit")) == [Queued("PartitionTimeLimit")]


def test_a_poll_carries_any_bytes_and_prefers_the_queue_to_the_accounts():
    answer = b"row A|PREEMPTED|\nrow B|CANCELLED by 42|\nrow A|PENDING|BeginTime\nanswered\n"
    answer += b"file job-a/turn-0/log-0 6 9\n\xff\nend\nend\nnow 5.5\n"
    assert read_poll(answer, {"a": "A", "b": "B", "c": "C"}) == {
        "a": Sight(5.5, {"turn-0/log-0": b"\xff\nend\n"}, Row("PENDING", "BeginTime"), more=True),
        "b": Sight(5.5, {}, Row("CANCELLED")),
        "c": Sight(5.5, {}, FORGOTTEN),
    }


def test_a_scheduler_that_did_not_answer_has_not_forgotten_the_job():
    assert read_poll(b"now 1\n", {"a": "A"})["a"].row is None


def test_a_poll_with_a_short_file_gives_no_bytes():
    assert read_poll(b"file job-a/slurm.log 9 0\nabend\nnow 1\n", {"a": "A"})["a"].files == {}


def questions(jobs, seconds):
    """For jobs that end one after the other, spread over that time."""
    cadence, count, settled = Cadence(), 0, 0
    cadence.stir(0)
    for tick in range(seconds * 5 + 5):
        now = tick / 5
        ending = min(jobs, int(jobs * now / seconds)) - settled
        if settled < jobs and cadence.due(now, jobs - settled, ending):
            cadence.asked(now)
            count, settled = count + 1, settled + ending
    return count


def test_questions_back_off_and_do_not_grow_with_the_jobs():
    assert questions(1, 3600) < 3600 / 20 + 10
    assert questions(50, 3600) < 1.5 * questions(1, 3600)
    assert questions(50, 600) < 2.5 * questions(1, 600)
