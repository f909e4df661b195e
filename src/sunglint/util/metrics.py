"""Counters, gauges and histograms, from any process, for the session's Prometheus endpoint.

Without `init(metrics_export_port=...)`, a measurement is checked and goes no further.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from sunglint.core import session
from sunglint.core.engine import Engine
from sunglint.exceptions import RayError
from sunglint.history.events import MetricReport, MetricSeries
from sunglint.metrics.reporter import Instrument, Reporter

__all__ = ["Counter", "Gauge", "Histogram"]

_Self = TypeVar("_Self", bound="Metric")

_connection: tuple[Engine | None, Reporter | None] = (None, None)
_connecting = threading.RLock()


class Metric:
    """What the three instruments share. Each is thread-safe, and can be pickled."""

    def __init__(
        self,
        kind: Literal["counter", "gauge", "histogram"],
        name: str,
        description: str,
        tag_keys: tuple[str, ...] | None,
        boundaries: Sequence[float] = (),
    ) -> None:
        if not isinstance(name, str) or not isinstance(description, str):
            raise TypeError(
                f"A metric's name and description are strings: {name!r}, {description!r}."
            )
        if not name:
            raise ValueError("A metric needs a name.")
        self._is_discarded = not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]*", name)
        if self._is_discarded:
            warnings.warn(
                f"The metric {name!r} will not be exported: a name has only letters, digits and "
                "underscores, and does not begin with a digit.",
                stacklevel=3,
            )
        self._instrument = Instrument(kind, name, description, tuple(sorted(set(boundaries))))
        self._tag_keys = tag_keys or ()
        self._default_tags: dict[str, str] = {}
        self._check_tag_keys()

    @property
    def info(self) -> dict[str, Any]:
        """The name, description, tag keys and default tags."""
        return {
            "name": self._instrument.name,
            "description": self._instrument.description,
            "tag_keys": self._tag_keys,
            "default_tags": dict(self._default_tags),
        }

    def set_default_tags(self: _Self, default_tags: Mapping[str, str]) -> _Self:
        """Use these tags wherever a measurement does not give its own. Returns the metric."""
        for key in default_tags:
            if key not in self._tag_keys:
                raise ValueError(
                    f"{key!r} is not among the tag_keys of {self._instrument.name}: "
                    f"{self._tag_keys}."
                )
        _check_tags(default_tags)
        self._default_tags = dict(default_tags)
        return self

    def _check_tag_keys(self) -> None:
        keys = self._tag_keys
        if not isinstance(keys, tuple) or not all(isinstance(key, str) for key in keys):
            raise TypeError(f"tag_keys must be a tuple of strings, not {keys!r}.")

    def _measure(self, value: float, tags: Mapping[str, str] | None) -> None:
        all_tags = self._default_tags
        if tags:
            _check_tags(tags)
            all_tags = {**all_tags, **tags}
        if missing := [key for key in self._tag_keys if key not in all_tags]:
            raise ValueError(f"{self._instrument.name} needs a value for: {', '.join(missing)}.")
        if (reporter := _reporter()) is not None and not self._is_discarded:
            reporter.measure(self._instrument, all_tags, float(value))


class Counter(Metric):
    """A total that only rises. It is exported as `ray_NAME_total`, summed over all processes."""

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        super().__init__("counter", name, description, tag_keys)

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        """Add `value`, which must be finite and above 0. `tags` go over the default tags."""
        if not 0 < _number(value) < math.inf:
            raise ValueError(f"A counter rises by a finite value above 0, not by {value}.")
        self._measure(value, tags)


class Gauge(Metric):
    """A value as last set. It is exported as `ray_NAME` for each process, while that lives."""

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        super().__init__("gauge", name, description, tag_keys)

    def set(self, value: float | None, tags: Mapping[str, str] | None = None) -> None:
        """None changes nothing."""
        if value is not None:
            self._measure(_number(value), tags)


class Histogram(Metric):
    """Counts of values up to each boundary, summed over all processes."""

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        self.boundaries = [] if boundaries is None else list(boundaries)
        if not self.boundaries or not all(_number(each) > 0 for each in self.boundaries):
            raise ValueError(
                f"A histogram needs boundaries above 0, such as [0.1, 1, 10], not {boundaries!r}."
            )
        finite = [float(each) for each in self.boundaries if each != math.inf]
        super().__init__("histogram", name, description, tag_keys, finite)
        if "le" in self._tag_keys:
            raise ValueError('A histogram cannot have the tag "le": it names the buckets.')

    @property
    def info(self) -> dict[str, Any]:
        return {**super().info, "boundaries": self.boundaries}

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        """Count `value` in its bucket. NaN is refused. `tags` go over the default tags."""
        if math.isnan(_number(value)):
            raise ValueError("A histogram cannot observe NaN: its sum would be NaN for good.")
        self._measure(value, tags)


def _number(value: float) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"A metric's value must be an int or a float, not {type(value).__name__}.")
    return value


def _check_tags(tags: Mapping[str, str]) -> None:
    for key, value in tags.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"Tags and their values must be strings, not {key!r}: {value!r}.")


def _reporter() -> Reporter | None:
    """None if the session has no endpoint."""
    engine, reporter = _connection
    return reporter if engine is session.current else _connect()


def _connect() -> Reporter | None:
    """Follow this process into its present session."""
    global _connection
    with _connecting:
        engine = session.current
        if engine is not _connection[0]:
            is_exported = engine is not None and engine.session.metrics_url is not None
            _connection = (engine, _reporter_for(engine) if engine and is_exported else None)
        return _connection[1]


def _reporter_for(engine: Engine) -> Reporter:
    me = engine.identity()

    def report(sequence: int, series: list[MetricSeries]) -> None:
        # A session that has gone has no endpoint to miss these.
        with contextlib.suppress(RayError, OSError):
            engine.record([MetricReport(me.worker_id, me.job_id, me.node_id, sequence, series)])

    reporter = Reporter(report)
    session.before_shutdown(reporter.close)
    return reporter


def _forget_after_fork() -> None:
    global _connection, _connecting
    _connection, _connecting = (None, None), threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)
