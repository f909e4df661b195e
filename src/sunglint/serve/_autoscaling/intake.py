"""What the controller knows of reporters: their clocks, their number and their deaths. Pure."""

from __future__ import annotations

import math

from sunglint.serve._autoscaling.reports import REPORT_EVERY_S, Report

_DRIFT = 1e-3
"""More than two machines' clocks drift apart in a second."""
_REPORTS_A_SECOND = 1000
_CENSUS_S = 5.0
_REMEMBERED_DEAD = 10_000


class Intake:
    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._clocks: dict[str, tuple[float, float]] = {}
        self._active: set[str] = set()
        self._active_before = 0
        self._census_at = -math.inf
        self._dead: dict[str, None] = {}

    def offset(self, report: Report, now: float) -> float:
        """What to add to the report's times. The quickest report from its node tells best."""
        if report.node_id == self._node_id:
            return 0.0
        known, at = self._clocks.get(report.node_id, (math.inf, now))
        offset = min(now - report.sent_at, known + _DRIFT * (now - at))
        self._clocks[report.node_id] = offset, now
        return offset

    def pause_s(self, reporter: str, now: float) -> float:
        if (age_s := now - self._census_at) > _CENSUS_S:
            self._active_before = len(self._active) if age_s < 2 * _CENSUS_S else 0
            self._active, self._census_at = set(), now
        self._active.add(reporter)
        return max(REPORT_EVERY_S, max(len(self._active), self._active_before) / _REPORTS_A_SECOND)

    def bury(self, reporter: str) -> None:
        """Its last report may still be on the way."""
        self._dead[reporter] = None
        if len(self._dead) > _REMEMBERED_DEAD:
            del self._dead[next(iter(self._dead))]

    def is_dead(self, reporter: str) -> bool:
        return reporter in self._dead
