"""Follows the nodes for one running group: drain notices, lost nodes and room to grow.

The supervisor adds `refs()` and `timeout()` to its own wait, and calls `check()` when either ends
it. A group below its greatest size keeps a request for one more worker open. That wakes it when
other work frees resources, and shows the demand to a cluster's autoscaler.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Any

from sunglint.core import objects, session
from sunglint.core.engine import NodeInfo
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import ActorUnavailableError, PlacementGroupUnschedulableError
from sunglint.train._config import FailureConfig
from sunglint.train._errors import WorkerGroupError, is_death, name_ranks
from sunglint.train._group.actor_group import ActorGroup
from sunglint.train._scaling.policy import ResizeDecision, ScalingPolicy
from sunglint.train._scaling.preemption import PreemptionError, PreemptionInfo, last_moment, notice
from sunglint.train._scaling.reservation import Reservation

logger = logging.getLogger("sunglint.train")

_VERDICT_S = 60.0
"""How long a cluster may take to declare a silent node dead."""


class Watch:
    def __init__(self, group: ActorGroup, policy: ScalingPolicy, config: FailureConfig) -> None:
        self.preemption: PreemptionInfo | None = None
        self.held = [location.node_id for location in group.locations]
        """The node of each rank, and then of the one more worker if that was granted."""
        self._group = group
        self._policy = policy
        self._config = config
        self._placed = list(self.held)
        self._engine = session.engine()
        self._nodes_may_change = self._engine.capabilities.can_grow and not group.in_driver
        self._changed: ObjectRef[Any] | None = None
        self._one_more: Reservation | None = None
        self._noticed_at: float | None = None
        now = time.monotonic()
        self._grow_from = now + policy.interval_s if len(group) < policy.most else None
        self._due = now if self._nodes_may_change else self._grow_from

    @property
    def expendable(self) -> frozenset[int]:
        """The ranks that the others may report without, once they have died."""
        if self.preemption is None or not self._config.relax_collectives_on_preemption:
            return frozenset()
        ranks = frozenset(self.preemption.preempted_ranks)
        return frozenset() if 0 in ranks else ranks

    def refs(self) -> list[ObjectRef[Any]]:
        refs = [self._changed, self._one_more.ready if self._one_more else None]
        return [ref for ref in refs if ref is not None]

    def timeout(self) -> float | None:
        return None if self._due is None else max(0.0, self._due - time.monotonic())

    def check(self) -> ResizeDecision | PreemptionInfo | None:
        """Return the news, if any. Raise PreemptionError once a preemption's time is up."""
        nodes, known = self._look(), self.preemption
        self._due = None
        self.preemption = notice(known, nodes, self._placed)
        if self.preemption is None:
            return self._consider_growing(nodes)
        self.close()
        if (left_s := self._time_left(self.preemption)) <= 0:
            raise PreemptionError(self.preemption, drain_timed_out=True)
        self._due = time.monotonic() + left_s
        return None if self.preemption == known else self.preemption

    def blame(self, error: WorkerGroupError) -> Exception:
        """The error itself, or a PreemptionError if it came from a node that was taken away."""
        if not self._nodes_may_change or (info := self._preemption_behind(error)) is None:
            return error
        cut_off = False
        if grace_s := self._config.preemption_grace_s:
            loops, left_s = self._group.loops, max(0.0, min(grace_s, self._time_left(info)))
            cut_off = len(self._group.wait(loops, len(loops), left_s)) < len(loops)
        announced = bool(self.preemption or info.deadline_ms) or any(
            getattr(each, "preempted", False) for each in error.worker_failures.values()
        )
        preempted = PreemptionError(info, cut_off, announced=announced)
        preempted.__cause__ = error
        return preempted

    def close(self) -> None:
        one_more, self._one_more = self._one_more, None
        if one_more is not None:
            one_more.release()

    def _look(self) -> list[NodeInfo]:
        # Asked for first, so that no change falls between the look and the next wait.
        if self._nodes_may_change and (
            self._changed is None or objects.wait([self._changed], timeout=0)[0]
        ):
            self._changed = self._engine.nodes_changed()
        return self._engine.nodes()

    def _time_left(self, info: PreemptionInfo) -> float:
        now = time.time()
        self._noticed_at = self._noticed_at or now
        return last_moment(info, self._noticed_at, self._config.preemption_grace_s) - now

    def _consider_growing(self, nodes: list[NodeInfo]) -> ResizeDecision | None:
        if self._grow_from is None or time.monotonic() < self._grow_from:
            self._due = self._grow_from
            return None
        granted = self._one_more.nodes() if self._one_more else []
        self.close()
        decision = self._policy.reconsider(len(self._placed), nodes, self._placed + granted)
        if isinstance(decision, ResizeDecision):
            self.held = self._placed + granted
            return decision
        if granted:  # It was of no use, and would be granted again at once.
            self._due = self._grow_from = time.monotonic() + max(self._policy.interval_s, 1.0)
        elif shape := self._policy.one_more(nodes, self._placed):
            with contextlib.suppress(PlacementGroupUnschedulableError):
                # The engine's notice of a pending group shows this name.
                name = f"one-more-training-worker-{os.urandom(4).hex()}"
                self._one_more = Reservation(shape, name)
        return None

    def _preemption_behind(self, error: WorkerGroupError) -> PreemptionInfo | None:
        """A lost rank's peers may raise long before the cluster knows that its node is gone."""
        failures = dict(error.worker_failures)
        silent = dict(self._group.unanswered)
        give_up = time.monotonic() + _VERDICT_S
        while True:
            nodes = self._look()
            lost = {self._placed[r] for r, e in failures.items() if getattr(e, "preempted", False)}
            if self._policy.elastic:
                lost |= {node.node_id for node in nodes if not node.alive}
            info = notice(self.preemption, nodes, self._placed, lost)
            going = set(info.preempted_ranks if info else ())
            alive = {node.node_id for node in nodes if node.alive}
            for rank in going:
                if self._placed[rank] not in alive or is_death(failures.get(rank, error)):
                    return info
            unreachable = {r for r, e in failures.items() if isinstance(e, ActorUnavailableError)}
            doubtful = unreachable | set(silent.values())
            doubtful = doubtful if self._policy.elastic else doubtful & going
            if not doubtful or (left_s := give_up - time.monotonic()) <= 0:
                return None
            logger.warning(
                "There is no answer from %s. Waiting up to %.0f s to learn if a node was lost.",
                name_ranks(list(doubtful)),
                left_s,
            )
            assert self._changed is not None
            for ref in objects.wait([*silent, self._changed], timeout=left_s)[0]:
                if ref in silent:
                    rank = silent.pop(ref)
                    try:
                        objects.get(ref)
                    except Exception as death:
                        failures[rank] = death
