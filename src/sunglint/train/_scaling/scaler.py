"""Carries out the scaling policy: finds each attempt its size, its group and its watch."""

from __future__ import annotations

import contextlib
import dataclasses

from sunglint.core import session
from sunglint.exceptions import PlacementGroupUnschedulableError
from sunglint.train._config import FailureConfig, ScalingConfig
from sunglint.train._group.actor_group import ActorGroup
from sunglint.train._group.driver_group import DriverGroup
from sunglint.train._scaling.node_watch import Watch
from sunglint.train._scaling.policy import ResizeDecision, ScalingPolicy
from sunglint.train._scaling.reservation import Reservation

_GRANT_S = 2.0
"""Resources that are not granted in this time only looked free."""


class Scaler:
    def __init__(self, scaling: ScalingConfig, failures: FailureConfig) -> None:
        self._policy = ScalingPolicy(scaling)
        self._scaling = scaling
        self._failures = failures
        self._reservation: Reservation | None = None
        self._watch: Watch | None = None
        self._just_held: list[str] = []

    @property
    def selectors(self) -> list[dict[str, str]]:
        """Where each rank may ever run."""
        return self._policy.shape(self._policy.most).selectors

    def decide(self) -> ResizeDecision:
        """The next group's size. An elastic run waits here until its least size fits."""
        self._policy = ScalingPolicy(self._scaling)
        return self._decide()

    def new_group(
        self, decision: ResizeDecision, label_selector: dict[str, str] | None = None
    ) -> ActorGroup:
        """A selector replaces the configured ones, so an elastic group is sized anew."""
        if decision.num_workers == 0:
            return DriverGroup(self._scaling.use_gpu)
        if label_selector:
            self._just_held = self._reservation.nodes() if self._reservation else []
            self.release()
            moved = dataclasses.replace(self._scaling, label_selector=label_selector)
            self._policy = ScalingPolicy(moved)
            decision = self._decide()
        return ActorGroup(self._policy.shape(decision.num_workers), self._reservation)

    def watch(self, group: ActorGroup) -> Watch:
        self._watch = Watch(group, self._policy, self._failures)
        return self._watch

    def release(self) -> None:
        """Give back all that was asked for since `decide`."""
        watch, self._watch = self._watch, None
        reservation, self._reservation = self._reservation, None
        with contextlib.ExitStack() as always:
            if reservation is not None:
                always.callback(reservation.release)
            if watch is not None:
                self._just_held = watch.held
                watch.close()

    def _decide(self) -> ResizeDecision:
        policy = self._policy
        if not policy.elastic:
            return policy.resize(policy.least)
        if not policy.shape(policy.least).resources:
            return policy.resize(policy.first_size(session.engine().nodes()))
        size = self._reserve_most(self._just_held)
        if size is None:
            reservation = self._reservation = Reservation(policy.shape(policy.least))
            reservation.wait()
            size, held = policy.least, reservation.nodes()
            # Whatever ended the wait may have made room for more.
            if policy.first_size(session.engine().nodes(), held) > size:
                self.release()
                size = self._reserve_most(held) or size
        return policy.resize(size, f"{size} of up to {policy.most} workers fit.")

    def _reserve_most(self, held: list[str]) -> int | None:
        """Reserve the most workers that fit now, if that is more than the least.

        What an engine calls free lags behind, and others may take it. Only a grant is sure.
        """
        policy, ceiling = self._policy, self._policy.most
        while True:
            size = min(ceiling, policy.first_size(session.engine().nodes(), held))
            if size == policy.least:
                return None
            with contextlib.suppress(PlacementGroupUnschedulableError):
                self._reservation = Reservation(policy.shape(size))
                if self._reservation.granted_within(_GRANT_S):
                    return size
            self.release()
            held, ceiling = [], size - 1
