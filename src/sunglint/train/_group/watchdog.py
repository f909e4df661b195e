"""Tells a deadlock or a stall from ranks that are merely slow, and shows where each rank is."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sunglint.exceptions import RayError
from sunglint.train._errors import WorkerGroupError, name_ranks
from sunglint.train._faults import FaultKind, blame
from sunglint.train._group.barrier import ranks_ahead
from sunglint.train._group.on_node import run_on_nodes
from sunglint.train._group.stalls import Reminder, StallClock
from sunglint.train._worker.stacks import Activity, look_from_outside

if TYPE_CHECKING:
    from sunglint.train._config import FailureConfig
    from sunglint.train._group.actor_group import ActorGroup
    from sunglint.train._group.meetings import Meetings

logger = logging.getLogger("sunglint.train")

_FIRST_LOOK_S = 2.0
_FIRST_WARNING_S = 30.0
_SLOW_UPLOAD_S = 60.0
_ANSWER_S = 2.0


class Watchdog:
    def __init__(self, group: ActorGroup, meetings: Meetings, config: FailureConfig) -> None:
        self._group = group
        self._barrier = meetings.barrier
        self._reports = meetings.reports
        limits = (config.stall_warning_s, config.stall_timeout_s)
        # In the driver, a loop that stands still is at a breakpoint.
        self._silence = StallClock(*((None, None) if group.in_driver else limits), time.monotonic())
        self._meeting = Reminder(_FIRST_LOOK_S)
        self._upload = Reminder(_SLOW_UPLOAD_S)
        self._last_seen: object = None

    @property
    def due_at(self) -> float:
        return min(self._silence.due_at, self._meeting.due_at, self._upload.due_at)

    def progress(self) -> None:
        self._silence.progress(time.monotonic())
        self._meeting.follow(self._barrier.since)
        self._upload.follow(oldest.since if (oldest := self._reports.oldest) else None)

    def look(self, running: Iterable[int], is_idle: bool) -> None:
        """Do what is due. `is_idle` says that no rank's message is waiting to be read."""
        now = time.monotonic()
        if waited_s := self._upload.take(now):
            self._warn_of_upload(waited_s)
        if not is_idle:
            return
        if self._silence.has_timed_out(now):
            raise self._stall(list(running))
        if silent_s := self._silence.take_warning(now):
            logger.warning(
                "No rank has reported or met the others for %.0f s. If that is to be expected, "
                "raise FailureConfig.stall_warning_s.\n%s",
                silent_s,
                self._stacks(list(running)),
            )
        if waited_s := self._meeting.take(now):
            self._look_at_stragglers(waited_s)

    def _stall(self, running: list[int]) -> WorkerGroupError:
        message = (
            f"No rank reported or met the others for {self._silence.timeout_s:g} s, "
            "which is FailureConfig.stall_timeout_s."
        )
        cause = blame(TimeoutError(message), FaultKind.TRAINING_CODE, "stall")
        uploading = sorted(oldest.uploading) if (oldest := self._reports.oldest) else []
        late = uploading or [rank for rank in running if rank not in self._barrier.waiting]
        return WorkerGroupError(f"{message}\n{self._stacks(running)}", dict.fromkeys(late, cause))

    def _warn_of_upload(self, waited_s: float) -> None:
        oldest = self._reports.oldest
        assert oldest is not None
        assert oldest.upload is not None
        logger.warning(
            "The checkpoint %s has waited %.0f s for the upload of %s.\n%s",
            oldest.upload.name,
            waited_s,
            name_ranks(list(oldest.uploading)),
            self._stacks(sorted(oldest.uploading)),
        )

    def _look_at_stragglers(self, waited_s: float) -> None:
        waiting, absent = self._barrier.waiting, self._barrier.absent
        call = self._barrier.call.value
        activities = self._activities([*waiting, *absent])
        seen = {rank: activities.get(rank, Activity("")) for rank in [*waiting, *absent]}
        # Sends and receives are counted too, so healthy ranks' counts may differ. Only when no
        # absent rank is at work of its own can none of them come.
        blocked = all(seen[rank].in_collective for rank in absent)
        counts = {rank: each.collectives for rank, each in seen.items()}
        cpu_s = [seen[rank].cpu_s for rank in absent]
        # Seen twice, so that a collective on a side thread has had time to be matched.
        sighting = (self._barrier.since, counts, cpu_s) if blocked else None
        if (
            blocked
            and sighting == self._last_seen
            and (stuck := ranks_ahead(counts, waiting, absent))
        ):
            raise self._barrier.mismatch(
                stuck, f"began a collective operation, which waits for the ranks in {call}"
            )
        self._last_seen = sighting
        if waited_s >= _FIRST_WARNING_S:
            stacks = self._stacks(absent, activities)
            logger.warning(
                "%s has waited %.0f s for %s.\n%s", call, waited_s, name_ranks(absent), stacks
            )

    def _activities(self, ranks: list[int]) -> dict[int, Activity]:
        """Those of the ranks that answer."""
        group, activities = self._group, {}
        calls = {group.intercom.call(group.workers[rank], "activity"): rank for rank in ranks}
        for ref in group.wait([*calls], len(calls), _ANSWER_S):
            with contextlib.suppress(RayError):  # A death also fails the rank's loop.
                if activity := group.get(ref):
                    activities[calls[ref]] = activity
        return activities

    def _stacks(self, ranks: list[int], activities: dict[int, Activity] | None = None) -> str:
        activities = self._activities(ranks) if activities is None else activities
        silent = {rank: self._group.locations[rank] for rank in ranks if rank not in activities}
        from_outside = run_on_nodes(
            look_from_outside, {rank: (at.node_id, at.pid) for rank, at in silent.items()}
        )
        ranks_by_story: dict[str, list[int]] = {}
        for rank in ranks:
            if rank in activities:
                story = f"at:\n{activities[rank].stack}"
            else:
                story = "not answering:\n" + from_outside.get(rank, "  Nor is its node.\n")
                if last := self._barrier.last_call.get(rank):
                    story += f"  It last called {last.call.value} at {last.where}.\n"
            ranks_by_story.setdefault(story, []).append(rank)
        return "".join(
            f"{name_ranks(alike).capitalize()} {'are' if alike[1:] else 'is'} {story}"
            for story, alike in ranks_by_story.items()
        ).rstrip()
