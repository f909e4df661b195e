"""PromQL built from metrics' definitions. Naming a tag that a metric lacks is an error."""

from __future__ import annotations

import json
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sunglint.metrics.definition import Definition, Unit
from sunglint.metrics.definitions.core import SESSION

_STEP = "$__rate_interval"
_STEP_S = "($__rate_interval_ms / 1000)"
_LONGEST_GAP = "10m"
"""A counter that was unseen for longer than this is taken for a new one."""


class Query(Struct, frozen=True):
    text: str
    tags: tuple[str, ...]
    """What tells the result's series apart."""
    unit: Unit
    is_rate: bool = False
    name: str = ""

    def named(self, name: str) -> Query:
        """With a word for the legend, where a panel has several queries."""
        return replace(self, name=name)

    def above_zero(self) -> Query:
        return replace(self, text=f"({self.text} > 0)")

    def divided_by(self, other: Query) -> Query:
        return Query(f"{self.text} / {other.above_zero().text}", self.tags, self.unit)

    def share_of(self, whole: Query) -> Query:
        """0, and not a gap, where there is a whole and no part."""
        part = replace(self, text=f"({self.text} or 0 * {whole.text})", unit="ratio")
        return part.divided_by(whole)


class Series(Struct, frozen=True):
    """Some of one metric's series."""

    definition: Definition
    matchers: tuple[str, ...] = ()

    def where(self, tag: str, operator: Literal["=", "=~", "!~"], value: str) -> Series:
        self._check(tag)
        return replace(self, matchers=(*self.matchers, f"{tag}{operator}{json.dumps(value)}"))

    def selector(self) -> str:
        suffix = "_bucket" if self.definition.kind == "histogram" else ""
        matchers = f"{{{', '.join(self.matchers)}}}" if self.matchers else ""
        return self.definition.exported_name + suffix + matchers

    def level(self, *by: str) -> Query:
        return self._summed(self.selector(), by)

    def peak(self, *by: str) -> Query:
        """A counter's total, also if its session ended within the dashboard's time range."""
        return self._summed(f"max_over_time({self.selector()}[$__range])", by)

    def growth(self, window: str, *by: str) -> Query:
        """Like `increase()`, which would miss the count with which a series first appears.

        A series that is new since Prometheus last tried the target counts in full. Only where
        Prometheus was not watching as the window began is there no telling new counts from old.
        """
        selector = self.selector()
        now = f"last_over_time({selector}[{window}])"
        before = f"last_over_time({selector}[{_LONGEST_GAP}] offset {window})"
        new = f"{now} and on (job, instance) up offset {window}"
        return self._summed(f"({now} - {before}) or ({new}) or increase({selector}[{window}])", by)

    def rate(self, *by: str) -> Query:
        growth = self.growth(_STEP, *by)
        return replace(growth, text=f"({growth.text} / {_STEP_S})", is_rate=True)

    def percentile(self, percent: int, *by: str) -> Query:
        buckets = self.growth(_STEP, *by, "le")
        text = f"histogram_quantile({percent / 100}, {buckets.text})"
        return Query(text, by, buckets.unit, name=f"p{percent}")

    def _summed(self, text: str, by: tuple[str, ...]) -> Query:
        self._check(*by)
        return Query(f"sum by ({', '.join(by)}) ({text})", by, self.definition.unit)

    def _check(self, *tags: str) -> None:
        added = (SESSION, "le") if self.definition.kind == "histogram" else (SESSION,)
        if unknown := set(tags) - {*self.definition.tag_keys, *added}:
            raise ValueError(f"{self.definition.name} has no tag {', '.join(sorted(unknown))}.")
