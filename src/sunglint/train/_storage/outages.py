"""Waits for remote storage that has stopped answering, so that a short outage costs no training."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from sunglint.core.storage.location import Location
from sunglint.core.uris import scrub
from sunglint.train._faults import FaultKind, blame

logger = logging.getLogger("sunglint.train")

T = TypeVar("T")

PATIENCE_S = 60.0
FIRST_PAUSE_S = 0.5


def outlast_outage(place: Location, step: Callable[[], T]) -> T:
    """Repeat `step` while `place` is out of reach. It must be safe to cut short and run again."""
    give_up_at, pause_s = time.monotonic() + PATIENCE_S, FIRST_PAUSE_S
    while True:
        try:
            return step()
        except OSError as error:
            if place.is_local or not _may_pass(error):
                raise
            if (left_s := give_up_at - time.monotonic()) <= 0:
                blame(error, FaultKind.SYSTEM, "storage")
                raise
            logger.warning(
                "Cannot store a checkpoint in %s. Trying again for up to %.0f s. %s",
                *(place, left_s, scrub(str(error))),
            )
        time.sleep(min(pause_s, left_s))
        pause_s *= 2


def _may_pass(error: OSError) -> bool:
    # Whatever goes wrong with a server, pyarrow raises a bare OSError with no number.
    is_bare = type(error) is OSError and error.errno is None
    return is_bare or isinstance(error, ConnectionError | TimeoutError)
