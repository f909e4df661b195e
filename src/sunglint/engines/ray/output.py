"""Shows workers' output and Sunglint's warnings in the driver."""

from __future__ import annotations

import os
from typing import Any

from sunglint.core import console
from sunglint.engines.ray import internals

_reported_places: set[str] = set()


class Readers:
    """Shared by a call's refs and the reporter. It goes when all of them have let go.

    Ray would report an error that nobody read, but takes the reporter's look for a reading.
    """

    has_looked = False
    error: str | None = None

    def __del__(self) -> None:
        if self.error is None or self.has_looked:
            return
        lines = reversed(self.error.splitlines())
        place = next((line for line in lines if line.startswith("  File ")), "")
        if place not in _reported_places and os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") != "1":
            _reported_places.add(place)
            warn(f"Unhandled error (nothing read it; repeats are not shown): {self.error}")


def show(batch: dict[str, Any]) -> None:
    """Print a batch of lines from Ray's log monitor."""
    if not str(batch["pid"]).isdigit():  # The autoscaler, or a raylet.
        internals.print_system_log(batch)
        return
    name = batch.get("actor_name") or batch.get("task_name") or "worker"
    elsewhere = "" if batch.get("ip") == batch.get("localhost") else f", ip={batch.get('ip')}"
    prefix = f"({name} pid={batch['pid']}{elsewhere})"
    console.write("".join(f"{prefix} {line}\n" for line in batch["lines"]), batch["is_err"])


def warn(text: str) -> None:
    console.write(f"sunglint: {text}\n")
