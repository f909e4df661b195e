"""The controller's side of the ranks' calls: it answers them, and commits their checkpoints."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._group.barrier import Arrival, Barrier, mismatch_error
from sunglint.train._group.report_queue import Pending, ReportQueue
from sunglint.train._storage.layout import Upload
from sunglint.train._storage.metric_values import Metrics
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.schedule import Waiter
from sunglint.train._worker.messages import (
    Answer,
    Ask,
    Call,
    Line,
    Meet,
    Message,
    Note,
    Proceed,
    Reply,
    Report,
    Uploaded,
)
from sunglint.train._worker.report_types import ReportedCheckpoint, ReportedCheckpointStatus

OnReport = Callable[[list[Metrics], Checkpoint | None, dict[int, float], bool], None]
"""Takes each rank's metrics, the stored checkpoint, how long each rank's step took, and whether
the checkpoint is to be validated."""


class _Asker(NamedTuple):
    give_up_at: float
    validated: bool


class Meetings:
    def __init__(
        self,
        size: int,
        folder: RunFolder,
        send: Callable[[int, Line, Reply], None],
        on_report: OnReport,
        on_note: Callable[[dict[str, Any]], None],
        preemption: Callable[[], Any],
        can_validate: bool,
    ) -> None:
        self.barrier = Barrier(size)
        self.reports = ReportQueue()
        self._folder = folder
        self._send = send
        self._on_report = on_report
        self._on_note = on_note
        self._preemption = preemption
        self._can_validate = can_validate
        self._askers: dict[int, _Asker] = {}
        """The ranks in `get_all_reported_checkpoints()`."""
        self._latest = Proceed(0, None)
        self._commits_told = [0] * size

    @property
    def due_at(self) -> float:
        return min(self._askers.values()).give_up_at if self._askers else math.inf

    @property
    def waiter(self) -> Waiter | None:
        """The rank that waits longest for validations, if any does."""
        waiting = {rank: each.give_up_at for rank, each in self._askers.items() if each.validated}
        if not waiting:
            return None
        rank = max(waiting, key=waiting.__getitem__)
        return Waiter(f"Rank {rank}, in get_all_reported_checkpoints(),", waiting[rank] == math.inf)

    def receive(self, rank: int, message: Message) -> None:
        now = time.monotonic()
        match message:
            case Report() | Meet():
                self._conclude(self.barrier.arrive(rank, message, now))
            case Uploaded(name):
                self.reports.uploaded(rank, name)
            case Ask(timeout_s, validated):
                give_up_at = math.inf if timeout_s is None else now + timeout_s
                self._askers[rank] = _Asker(give_up_at, validated and self._can_validate)
            case Note(fields):
                self._on_note({"rank": rank, **fields})
                self._send(rank, Line.CALLS, Answer())
        self.settle()

    def drop(self, rank: int) -> None:
        self._conclude(self.barrier.drop(rank))
        self.settle()

    def settle(self) -> None:
        """Publish the reports that are complete, and answer those who asked after them."""
        while pending := self.reports.pop_complete():
            self._publish(pending)
        for rank, (give_up_at, validated) in list(self._askers.items()):
            is_early = self.reports.oldest or (validated and self._folder.pending_validation)
            if not is_early or time.monotonic() >= give_up_at:
                del self._askers[rank]
                self._send(rank, Line.CALLS, Answer(self._listing()))

    def _conclude(self, arrivals: dict[int, Arrival] | None) -> None:
        if arrivals is None:
            return
        if isinstance(first := arrivals[0], Meet):
            value = self._preemption() if first.call is Call.PREEMPTION else first.payload
            for rank in arrivals:
                self._send(rank, Line.CALLS, Answer(value))
            return
        reports = {rank: each for rank, each in arrivals.items() if isinstance(each, Report)}
        upload = self._open_upload(reports)
        pending = self.reports.add(reports, upload, time.monotonic())
        for rank in pending.uploading:
            assert upload is not None
            self._send(rank, Line.CALLS, upload)
        for rank in pending.released:
            self._proceed(rank, Line.CALLS)

    def _open_upload(self, reports: dict[int, Report]) -> Upload | None:
        if not any(report.has_checkpoint for report in reports.values()):
            return None
        if stored := [report.stored_as for report in reports.values() if report.stored_as]:
            return Upload(stored[0], stored[0])
        in_place = any(report.in_place for report in reports.values())
        return self._folder.new_upload(reports[0].folder_name, in_place=in_place)

    def _publish(self, pending: Pending) -> None:
        reports, checkpoint, validation = pending.reports, None, None
        if pending.upload is not None:
            name = _agreed_name(pending.names)
            upload = pending.upload if name == pending.upload.name else Upload(name, name)
            validation = pending.validation
            # A callback may change the metrics that it is given.
            checkpoint = self._folder.commit(upload, dict(reports[0].metrics), validation)
            self._latest = Proceed(self._latest.commits + 1, checkpoint)
        # The ranks train on while the callbacks run. The next report waits for them.
        for rank, line in pending.listeners:
            self._proceed(rank, line)
        metrics = [report.metrics for report in reports.values()]
        step_s = {rank: each.step_s for rank, each in reports.items()}
        self._on_report(metrics, checkpoint, step_s, validation is not None)

    def _proceed(self, rank: int, line: Line) -> None:
        # A checkpoint holds its filesystem, which may be slow to unpickle.
        is_news = self._commits_told[rank] < self._latest.commits
        self._commits_told[rank] = self._latest.commits
        self._send(rank, line, self._latest if is_news else self._latest._replace(latest=None))

    def _listing(self) -> list[ReportedCheckpoint]:
        return [
            ReportedCheckpoint(
                checkpoint, entry.metrics, ReportedCheckpointStatus(entry.status), entry.reason
            )
            for entry, checkpoint in self._folder.checkpoints
        ]


def _agreed_name(names: dict[int, str]) -> str:
    first, *others = set(names.values())
    if others:
        places = ", ".join(f"rank {rank} in {name!r}" for rank, name in sorted(names.items()))
        raise mismatch_error(
            f"The ranks put one report's checkpoint in different folders: {places}. "
            "They must all use the same one.",
            list(names),
            "checkpoint folders",
        )
    return first
