"""The one door through which Serve's own measurements reach the session's endpoint."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sunglint.metrics.definition import Definition
from sunglint.metrics.reporter import Instrument
from sunglint.util import metrics


def is_exported() -> bool:
    return metrics._reporter() is not None


def measure(definition: Definition, value: float, **tags: str) -> None:
    """Add to a counter, set a gauge, or observe for a histogram."""
    measure_all(definition, (value,), **tags)


def measure_all(definition: Definition, values: Sequence[float], **tags: str) -> None:
    if reporter := metrics._reporter():
        reporter.measure(_instrument(definition, tuple(tags)), tags, *values)


@functools.cache
def _instrument(definition: Definition, tag_keys: tuple[str, ...]) -> Instrument:
    if set(tag_keys) != set(definition.tag_keys):
        raise ValueError(f"{definition.name} takes the tags {definition.tag_keys}, not {tag_keys}.")
    boundaries = tuple(map(float, definition.boundaries))
    return Instrument(definition.kind, definition.name, definition.description, boundaries)
