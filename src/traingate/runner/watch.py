"""One attempt while it runs: its log is written and read, and it is told when to stop."""

import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from traingate import judge
from traingate.backends.launch import ranks_per_node
from traingate.backends.stream import Mark, StreamDecoder
from traingate.model.evidence import Evidence, Hits
from traingate.model.launch import Connection, Launch, Output, Queued, Started
from traingate.model.outcome import Outcome, Stop
from traingate.model.progress import Observer, Progress
from traingate.readers import Reader
from traingate.runner.clock import Clock
from traingate.runner.log import LogJoiner
from traingate.runner.marks import Marks
from traingate.runner.masking import Masker
from traingate.runner.telemetry import Telemetry
from traingate.store.runs import LOG_NAME, writing

# A job that has done enough runs on for a moment: a NaN or a crash that is already on its way must be seen.
_LAST_LOOK_S = 0.3
_LAST_LOOK_AT_RANKS_S = 1.0
_SPARKLINE_POINTS = 40


class Watch:
    def __init__(
        self,
        launch: Launch,
        progress: Progress,
        *,
        telemetry: Telemetry,
        masker: Masker,
        observer: Observer,
        live_output: bool,
    ) -> None:
        self.launch = launch
        self.log = launch.output.with_name(LOG_NAME)
        self.telemetry = telemetry
        self.clock = Clock(launch.job)
        self.marks = Marks(launch.job)
        self._progress = progress
        self._masker = masker
        self._observer = observer
        self._live_output: Path | None = launch.output if live_output else None
        self._decoder = StreamDecoder(launch.id)
        self._joiner = LogJoiner(masker, launch.job.nodes)
        self._reader = Reader(judge.wanted(launch.job))
        # What `setup` prints is searched like the rest of the log, but is no evidence of training.
        self._setup_reader = Reader(judge.wanted(launch.job)) if launch.job.setup else None
        self._setup_hits: dict[str, Hits] = {}
        self.setup_lines: int | None = None
        self._lines = 0
        self._written = False
        self._activity = 0
        self._unjudged = False
        self._wish: tuple[Stop, str] | None = None
        self._satisfied_at: float | None = None

    def take(self, event: Queued | Started | Output | Connection) -> None:
        match event:
            case Queued(reason) if self.clock.started is None:
                self._show(state="queued", detail=self._masker.text(reason))
            case Started(ago_s):
                self._start(ago_s)
            case Connection(up, detail, suspended):
                self.marks.was_suspended |= suspended
                self.clock.connect(up)
                self._show(detail="" if up else self._masker.text(detail))
            case Output():
                for piece in self._decoder.feed(event):
                    if isinstance(piece, Mark):
                        self._take_mark(piece)
                    else:
                        self._write(self._joiner.add(piece))

    def look(self) -> Outcome | None:
        """Judge what has come so far. Returns why the job should be stopped now, if it should."""
        if self._live_output:
            self._reader.follow(self._live_output)
        if self._reader.activity != self._activity:
            self._activity = self._reader.activity
            self.clock.observe()
            self._unjudged = True
        if self._unjudged:
            self._unjudged = False
            evidence = self._evidence()
            self._wish = judge.early_stop(self.launch.job, evidence)
            self._show_training(evidence)
        if self._wish and (self._wish[0] is not Stop.SATISFIED or self._had_last_look()):
            return Outcome(stop=self._wish[0], detail=self._wish[1])
        return None if self._wish else self.clock.passed_limit(self._progress.detail, self._progress.step)

    def begin_stop(self, why: Outcome) -> Outcome:
        line = self._lines if why.stop_line is None else why.stop_line  # another process may have begun it
        self.marks.stopping = self.marks.stopping or replace(why, stop_line=line)
        self._show(state="stopping", detail=self.marks.stopping.detail)
        return self.marks.stopping

    def end_log(self) -> None:
        self.clock.end()
        for output in self._decoder.finish():
            self._write(self._joiner.add(output))
        for data in self._joiner.finish():
            self._write(data)

    def evidence(self, setup_lines: int | None) -> Evidence:
        """All that the attempt showed, once its output is back."""
        output = self.launch.output
        with writing(self.log):
            if not self._written:
                self._read_earlier_log(setup_lines)
            if self._setup_reader:  # the test never started
                self._reader, self._setup_reader = self._setup_reader, None
            if self._masker:
                self._reader.follow(output)  # first, since stars in a binary record break its checksum
                self._masker.scrub(output)
        self._reader.finish(output)
        evidence = self._evidence()
        return replace(evidence, series=self.telemetry.series() | evidence.series)

    def _evidence(self) -> Evidence:
        evidence = self._reader.evidence()
        hits = dict(evidence.hits)
        for key, early in self._setup_hits.items():
            late = hits.get(key, Hits())
            hits[key] = Hits(early.count + late.count, early.kept + late.kept)
        return replace(evidence, hits=hits)

    def _read_earlier_log(self, setup_lines: int | None) -> None:
        """Nothing came, so what a runner that was killed had saved is the log."""
        self.log.touch()
        with self.log.open("rb") as log:
            if setup_lines is not None:
                for line in islice(log, setup_lines):
                    self._read(line)
                self._end_setup()
            while data := log.read(1 << 20):
                self._read(data)

    def _read(self, data: bytes) -> None:
        self._lines += data.count(b"\n")
        if self._setup_reader:
            self._setup_reader.feed(data)
        self._reader.feed(b"\n" * data.count(b"\n") if self._setup_reader else data)

    def _end_setup(self) -> None:
        if self._setup_reader:
            self._setup_reader.finish()
            self._setup_hits, self._setup_reader = self._setup_reader.evidence().hits, None
            self.setup_lines = self._lines

    def _start(self, ago_s: float = 0.0) -> None:
        self.clock.start(ago_s)
        if not self.marks.stopping:
            self._show(state="running", detail="", started=self.clock.started)

    def _take_mark(self, mark: Mark) -> None:
        if self.clock.started is None:
            self._start()
        if mark.kind == "note":
            self.telemetry.feed(mark.node, self._masker.text(mark.detail), training=self._reader.activity > 0)
        elif mark.kind == "started":
            self._write(self._joiner.end_line())
            self.clock.begin_test()
            self._end_setup()
        else:
            self.marks.take(mark, self._lines)

    def _write(self, data: bytes) -> None:
        if not data:
            return
        with writing(self.log), self.log.open("ab" if self._written else "wb") as log:
            log.write(data)
        self._written = self._unjudged = True
        self._read(data)
        self._observer.printed(self._progress.label, data)

    def _had_last_look(self) -> bool:
        job, now = self.launch.job, time.monotonic()
        self._satisfied_at = self._satisfied_at or now
        alone = job.nodes == 1 and ranks_per_node(job) == 1
        return now - self._satisfied_at >= (_LAST_LOOK_S if alone else _LAST_LOOK_AT_RANKS_S)

    def _show_training(self, evidence: Evidence) -> None:
        loss, step_time = evidence.metric("loss"), evidence.metric("step_time")
        counted = loss or evidence.metric("throughput")
        shown = np.linspace(0, len(loss) - 1, min(len(loss), _SPARKLINE_POINTS)).round().astype(int)
        self._show(
            step=counted.point(-1)[0] if counted else None,
            observations=evidence.observations,
            done=judge.share_done(self.launch.job, evidence),
            losses=tuple(loss.values[shown].tolist()),
            step_time=float(np.median(step_time.values[-9:])) if step_time else None,
        )

    def _show(self, **changes: object) -> None:
        progress = replace(self._progress, **changes)  # type: ignore[arg-type]
        if progress != self._progress:
            self._progress = progress
            self._observer.progressed(progress)
