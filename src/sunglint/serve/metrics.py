"""`util.metrics`, with tags that say which replica and which route a measurement is from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from sunglint.metrics.definitions.serve import REPLICA
from sunglint.serve import context
from sunglint.serve._routing.request_context import current_request
from sunglint.util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]

_Self = TypeVar("_Self", bound="_Tagged")


class _Tagged(metrics.Metric):
    """Tags are found at each measurement: a module's metric is made before any replica is."""

    def _check_tag_keys(self) -> None:
        super()._check_tag_keys()
        self._refuse_reserved(self._tag_keys)

    def set_default_tags(self: _Self, default_tags: Mapping[str, str]) -> _Self:
        self._refuse_reserved(tuple(default_tags))
        return super().set_default_tags(default_tags)

    def _measure(self, value: float, tags: Mapping[str, str] | None) -> None:
        automatic = context._replica_tags() if context._current else {}
        if "route" in self._tag_keys and "route" not in self._default_tags:
            request = current_request.get()
            automatic["route"] = request.route if request else ""
        super()._measure(value, {**automatic, **(tags or {})})

    def _refuse_reserved(self, keys: tuple[str, ...]) -> None:
        if context._current and (reserved := [key for key in keys if key in REPLICA]):
            raise ValueError(
                f"Serve sets the tag {reserved[0]!r} of {self._instrument.name} itself. Remove it."
            )


class Counter(_Tagged, metrics.Counter):
    """A total that only rises. Put "route" in `tag_keys` to have the request's route as a tag."""


class Gauge(_Tagged, metrics.Gauge):
    """A value as last set. Put "route" in `tag_keys` to have the request's route as a tag."""


class Histogram(_Tagged, metrics.Histogram):
    """Values in buckets. Put "route" in `tag_keys` to have the request's route as a tag."""
