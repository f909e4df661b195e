"""What a process tells the controller about its load, and what it hears back."""

from __future__ import annotations

from msgspec import Struct

from sunglint.core.refs import ObjectRef

REPORT_EVERY_S = 0.1
"""While a count keeps changing. The first change after a quiet spell is sent at once."""

QUEUED = "queued"
"""Calls that wait in a router."""
UNREAD = "unread"
"""Calls that a router has sent to a replica which is too busy to read them."""
RUNNING = "running"

Steps = tuple[list[float], list[float]]
"""Times on the node's monotonic clock, and the value from each on."""


class Load(Struct, array_like=True, gc=False):
    """What one router or replica has seen of one deployment since its last report."""

    app: str
    deployment: str
    source: str
    """A replica's id, or a name that a router has made up."""
    counts: dict[str, Steps]
    rejected: int = 0
    finished: int = 0
    stats: dict[str, Steps] = {}
    """The values of `record_autoscaling_stats()`."""
    stats_problem: str | None = None
    last: bool = False
    """The source has closed."""


class Report(Struct, array_like=True, gc=False):
    reporter: str
    number: int
    """Counts a reporter's reports, so that a repeated one is known."""
    node_id: str
    """Whose clock its times are on."""
    sent_at: float
    loads: list[Load]
    lifeline: list[ObjectRef[None]] = []
    replica: str | None = None
    """In place of a lifeline: the replica in whose process the reporter's routers are."""


class Receipt(Struct, array_like=True, gc=False):
    life: str
    """New each time that the controller starts, and so has forgotten all reports."""
    pause_s: float
    """How long to wait before the next report, so that many reporters do not swamp it."""
    unknown: list[str]
    """The sources whose deployments the controller does not autoscale, or not yet."""
    taken_for_dead: bool = False
    """The reporter was given up although it lives, so it must begin again under a new name."""
