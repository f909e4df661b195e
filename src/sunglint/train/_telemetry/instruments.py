"""Metric types that remember their value. Each is one series, or one for each member of an enum.

A value goes to `util.metrics` as it changes, so nothing here has a thread.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Generic, TypeVar

from sunglint.metrics.definition import Definition
from sunglint.util import metrics

E = TypeVar("E", bound=Enum)
_M = TypeVar("_M", metrics.Counter, metrics.Gauge)


def _bind(kind: type[_M], definition: Definition, tags: Mapping[str, str]) -> _M:
    """Refuse wrong tags now, and not at the first measurement, which may be hours away."""
    if definition.kind != kind.__name__.lower():
        raise ValueError(f"{definition.name} is a {definition.kind}, not a {kind.__name__}.")
    if set(tags) != set(definition.tag_keys):
        raise ValueError(
            f"{definition.name} takes the tags {sorted(definition.tag_keys)}, not {sorted(tags)}."
        )
    return kind(definition.name, definition.description, definition.tag_keys).set_default_tags(tags)


class Level:
    """A gauge that holds the last value."""

    def __init__(self, definition: Definition, tags: Mapping[str, str]) -> None:
        self._gauge = _bind(metrics.Gauge, definition, tags)
        self._value = 0.0

    def set(self, value: float) -> None:
        self._value = value
        self._gauge.set(value)

    def get_value(self) -> float:
        return self._value

    def reset(self) -> None:
        self.set(0.0)


class EnumGauge(Generic[E]):
    """1 for the current member of an enum and 0 for the others. `key` is the tag that names it."""

    def __init__(
        self, definition: Definition, tags: Mapping[str, str], key: str, members: type[E]
    ) -> None:
        self._levels = {each: Level(definition, {**tags, key: each.name}) for each in members}

    def set(self, current: E) -> None:
        chosen = self._levels[current]
        for level in self._levels.values():
            level.set(float(level is chosen))

    def get_value(self, member: E) -> float:
        return self._levels[member].get_value()

    def reset(self) -> None:
        for level in self._levels.values():
            level.reset()


class Timer:
    """A gauge of seconds that add up. Thread-safe, because uploads may have their own thread."""

    def __init__(
        self,
        definition: Definition,
        tags: Mapping[str, str],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._level = Level(definition, tags)
        self._clock = clock
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Add the time that the block takes, also if it raises."""
        began = self._clock()
        try:
            yield
        finally:
            with self._lock:
                self._level.set(self._level.get_value() + self._clock() - began)

    def get_value(self) -> float:
        return self._level.get_value()

    def reset(self) -> None:
        with self._lock:
            self._level.reset()


class Tally:
    """Counters that share `tags` and differ in the tags named by `keys`. They cannot be reset."""

    def __init__(self, definition: Definition, tags: Mapping[str, str], *keys: str) -> None:
        self._counter = _bind(metrics.Counter, definition, {**tags, **dict.fromkeys(keys, "")})
        self._keys = keys
        self._values: dict[tuple[str, ...], float] = {}

    def add(self, amount: float, *labels: str) -> None:
        if amount:
            self._counter.inc(amount, dict(zip(self._keys, labels, strict=True)))
            self._values[labels] = self.get_value(*labels) + amount

    def get_value(self, *labels: str) -> float:
        return self._values.get(labels, 0.0)
