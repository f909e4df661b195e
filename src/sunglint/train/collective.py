"""Lets a training loop's ranks wait for each other and share small values, in any framework."""

from __future__ import annotations

import logging
import pickle
from typing import TypeVar

from sunglint.core import pickling
from sunglint.train._worker.context import call_site, current_run
from sunglint.train._worker.messages import Call, Meet

__all__ = ["barrier", "broadcast_from_rank_zero"]

logger = logging.getLogger("sunglint.train")

T = TypeVar("T")

_SMALL_BYTES = 1000
_warned_at: set[str] = set()


def barrier() -> None:
    """Wait until every rank has called this."""
    current_run("barrier").ask(Call.BARRIER.value, Meet(call_site(), Call.BARRIER))


def broadcast_from_rank_zero(data: T) -> T:
    """Wait until every rank has called this, and return a copy of rank 0's `data`."""
    run, where, payload = current_run("broadcast_from_rank_zero"), call_site(), None
    if run.context.get_world_rank() == 0:
        payload = pickling.dumps(data)
        if len(payload) > _SMALL_BYTES and where not in _warned_at:
            _warned_at.add(where)
            logger.warning(
                "broadcast_from_rank_zero() at %s was given %d bytes, which all pass through the "
                "controller. For large values, use your framework's broadcast.",
                where,
                len(payload),
            )
    copy: T = pickle.loads(run.ask(Call.BROADCAST.value, Meet(where, Call.BROADCAST, payload)))
    return copy
