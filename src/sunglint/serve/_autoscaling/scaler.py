"""The shell around one deployment's policy: shows it the load, and carries out what it decides.

It sleeps until a report arrives, the replicas change, or the time comes that the policy asked for.
"""

from __future__ import annotations

import asyncio
import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from sunglint.metrics.definitions import serve as definitions
from sunglint.serve._autoscaling import journal
from sunglint.serve._autoscaling.config import AutoscalingConfig, AutoscalingPolicy, bounded
from sunglint.serve._autoscaling.decision import Decision, Observation
from sunglint.serve._autoscaling.load import DeploymentLoad
from sunglint.serve._autoscaling.policy import Proposals, history_needed_s, policy_for
from sunglint.serve._autoscaling.policy_host import Facts, Verdict
from sunglint.serve._control.view import DeploymentView
from sunglint.serve._ids import DeploymentID
from sunglint.serve._telemetry.measure import is_exported, measure

logger = logging.getLogger("sunglint.serve")

Scale = Callable[[str, str, int], None]
Record = Callable[[str, str, dict[str, Any]], None]

_BETWEEN_TICKS_S = 0.05
_BETWEEN_COMPLAINTS_S = 10.0


class Scaler:
    def __init__(self, view: DeploymentView, scale: Scale, record: Record) -> None:
        now = time.monotonic()
        self.id = DeploymentID(view.spec.name, view.app.name)
        self.load = DeploymentLoad(0, now)
        self._scale, self._record = scale, record
        self._journal = journal.LoadJournal(self.load)
        self._tick_timer: asyncio.TimerHandle | None = None
        self._journal_timer: asyncio.TimerHandle | None = None
        self._ticked_at = self._complained_at = -math.inf
        self._tick_due = math.inf
        self._grew_at: float | None = None
        self._shrank_at: float | None = None
        self.configure(view)
        # Replicas that run already have a past that went with the last controller.
        self._no_shrink_until = now + self.config.look_back_period_s if view.ready else now

    def configure(self, view: DeploymentView) -> None:
        """Begin afresh with a newly deployed config. What is known of the load stays."""
        config = view.spec.autoscaling_config
        assert config is not None
        self.view = view
        self.config: AutoscalingConfig = config
        self.custom: AutoscalingPolicy | None = next(
            (
                each
                for each in (view.app.autoscaling_policy, config.policy)
                if each and each._is_custom()
            ),
            None,
        )
        self.follows_app = self.custom is not None and self.custom is not config.policy
        self.load.store.keep_s = max(
            history_needed_s(config), config.look_back_period_s, 2 * journal.WRITE_EVERY_S
        )
        self._policy, self._proposals = policy_for(config), Proposals(config)
        self._policy_problem: str | None = None
        self._last_change: tuple[int, int] | None = None

    def see(self, view: DeploymentView) -> None:
        if view.target != self.view.target:
            self._last_change = None
        self.view, now = view, time.monotonic()
        alive = frozenset((*view.ready, *view.starting, *view.leaving))
        self.load.set_replicas(alive, bool(view.ready), now)
        self._journal.count_replicas(len(alive), now)
        self._tick_at(now)

    def stir(self) -> None:
        """The load has changed."""
        now = time.monotonic()
        self._tick_at(now)
        if self._journal_timer is None:
            self._journal.skip_idle_time(now)
            self._journal_later()

    def error(self) -> str | None:
        problems = [self._policy_problem] if self._policy_problem else []
        if bad := self.load.stats_problems:
            replica, problem = next(iter(bad.items()))
            others = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
            problems.append(f"On replica {replica}{others}, {problem}")
        return " ".join(problems) or None

    def close(self) -> None:
        if self._tick_timer is not None:
            self._tick_timer.cancel()
        if self._journal_timer is not None:
            self._journal_timer.cancel()
            self._write_load(last=True)
        self._set_gauges(0, 0, 0)

    def tick(self) -> None:
        self._tick_timer, self._tick_due = None, math.inf
        now = self._ticked_at = self.load.now = time.monotonic()
        observation = self._observation()
        if self.custom is None:
            decision = self._policy.decide(observation, now)
            self._carry_out(decision, now, time.monotonic() - now)
        elif not observation.ready:
            # Requests must not wait at zero replicas for a policy that may be broken.
            self._carry_out(self._proposals.decide(observation, now, None), now, None)

    def facts(self) -> Facts | None:
        """For a custom policy. None while there is no data."""
        now = self.load.now = time.monotonic()
        load, view, window_s = self.load, self.view, self.config.look_back_period_s
        function = self.config.aggregation_function.value
        if (ongoing := load.ongoing(window_s, function)) is None:
            return None
        queued, stats = load.queued(window_s, function) or 0.0, load.stats(view.ready, window_s)
        changes = self._grew_at, self._shrank_at
        return Facts(view.target, view.ready, ongoing, queued, stats, *changes, now, _epoch())

    def is_waking(self) -> bool:
        return not self.view.ready and bool(self.load.ongoing(0, "max"))

    def hear(self, verdict: Verdict, asked_with: Facts | None) -> None:
        """Take a custom policy's answer, unless the size has changed since it was asked."""
        now = self.load.now = time.monotonic()
        self._note_problem(verdict, now)
        if verdict.wanted is None or asked_with is None:
            self._proposals = Proposals(self.config)  # A delay counts only unbroken wishes.
        elif asked_with.target == self.view.target:
            decision = self._proposals.decide(self._observation(), now, verdict.wanted)
            if decision.replicas != self.view.target:
                decision = decision._replace(reason=decision.reason + self._seen(asked_with))
            self._carry_out(decision._replace(again_at=None), now, verdict.took_s)

    def _seen(self, facts: Facts) -> str:
        """The custom metrics that a policy was shown, to follow its reason."""
        totals = (
            f"{name}={sum(facts.aggregate(each, self.config) or 0 for each in series.values()):g}"
            for name, series in sorted(facts.stats.items())
        )
        return f"; the replicas' metrics add up to {', '.join(totals)}" if facts.stats else ""

    def _observation(self) -> Observation:
        view = self.view
        limit = view.spec.max_ongoing_requests
        return Observation(view.target, len(view.ready), limit, self._startup_s(), self.load)

    def _startup_s(self) -> float | None:
        return statistics.median(self.view.startup_s) if self.view.startup_s else None

    def _carry_out(self, decision: Decision, now: float, took_s: float | None) -> None:
        target, count = self.view.target, decision.replicas
        if now < self._no_shrink_until and count < bounded(target, self.config):
            count = bounded(target, self.config)
            self._tick_at(self._no_shrink_until)
        if decision.again_at is not None:
            self._tick_at(decision.again_at)
        if count != target:
            self._note_change(decision, target, count)
            self._scale(self.id.app_name, self.id.name, count)
        if is_exported():
            inputs, function = decision.inputs, self.config.aggregation_function.value
            ongoing = self.load.ongoing(self.config.look_back_period_s, function) or 0
            self._set_gauges(count, inputs.get("need", count), inputs.get("ongoing", ongoing))
            if took_s is not None:
                scope = "application" if self.follows_app else "deployment"
                tags = self.id._tags() | {"policy_scope": scope}
                measure(definitions.AUTOSCALING_POLICY_TIME, 1000 * took_s, **tags)

    def _note_change(self, decision: Decision, before: int, after: int) -> None:
        if self._last_change == (before, after):
            return  # It was asked for already, and the reconciler has yet to act.
        self._last_change, view = (before, after), self.view
        if after > before:
            self._grew_at = time.time()
        else:
            self._shrank_at = time.time()
        running = self.load.running_now(view.ready)
        inputs = {
            "ready": len(view.ready),
            "starting": len(view.starting),
            "replicas_reporting": running.reported if running else 0,
            "running_now": running and running.sum,
            "most_on_a_replica": running and running.max,
            "queued_now": self.load.queued(0, "max"),
            "startup_s": self._startup_s(),
            "min_replicas": self.config.min_replicas,
            "max_replicas": self.config.max_replicas,
            **decision.inputs,
        }
        self._tell(before, after, decision.reason, inputs)

    def _note_problem(self, verdict: Verdict, now: float) -> None:
        assert self.custom is not None
        problem = verdict.problem and (
            f"The autoscaling policy {self.custom.policy_function} {verdict.problem}"
        )
        is_new = problem and not self._policy_problem
        self._policy_problem = problem
        if problem and is_new and now - self._complained_at > _BETWEEN_COMPLAINTS_S:
            self._complained_at = now
            logger.warning("%r holds its size. %s\n%s", self.id, problem, verdict.details)
            self._tell(self.view.target, self.view.target, problem, {})

    def _tell(self, before: int, after: int, reason: str, inputs: dict[str, Any]) -> None:
        fields = {"deployment": self.id.name, "from": before, "to": after, "reason": reason}
        self._record(journal.DECISION, self.id.app_name, fields | {"inputs": inputs})

    def _set_gauges(self, target: int, wanted: float, ongoing: float) -> None:
        for gauge, value in (
            (definitions.AUTOSCALING_TARGET_REPLICAS, target),
            (definitions.AUTOSCALING_DESIRED_REPLICAS, wanted),
            (definitions.AUTOSCALING_MAX_REPLICAS, self.config.max_replicas),
            (definitions.AUTOSCALING_TOTAL_REQUESTS, ongoing),
            (definitions.AUTOSCALING_TARGET_ONGOING_REQUESTS, self.config.target_ongoing_requests),
        ):
            measure(gauge, value, **self.id._tags())

    def _tick_at(self, at: float) -> None:
        at = max(at, self._ticked_at + _BETWEEN_TICKS_S)
        if at < self._tick_due:
            if self._tick_timer is not None:
                self._tick_timer.cancel()
            self._tick_due = at
            loop = asyncio.get_running_loop()
            self._tick_timer = loop.call_later(at - time.monotonic(), self.tick)

    def _journal_later(self) -> None:
        loop = asyncio.get_running_loop()
        self._journal_timer = loop.call_later(journal.WRITE_EVERY_S, self._keep_journal)

    def _keep_journal(self) -> None:
        self._journal_timer = None
        self._write_load(last=False)
        load, window_s = self.load, journal.WRITE_EVERY_S
        if load.ongoing(window_s, "max") or load.finished(window_s) or load.rejected(window_s):
            self._journal_later()

    def _write_load(self, *, last: bool) -> None:
        now = self.load.now = time.monotonic()
        if fields := self._journal.rows(now, last=last):
            fields |= {
                "deployment": self.id.name,
                "start": round(fields["start"] + _epoch(), 3),
                "config": self.config.model_dump(exclude_unset=True),
                "max_ongoing_requests": self.view.spec.max_ongoing_requests,
                "startup_s": self._startup_s(),
            }
            self._record(journal.LOAD, self.id.app_name, fields)


def _epoch() -> float:
    """What turns a monotonic time into a Unix time."""
    return time.time() - time.monotonic()
