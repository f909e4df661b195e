"""Lets the calls of a busy method leave out their header.

One more argument costs Ray about as much as all the rest that Sunglint adds to a call. So a caller
stores the header in the cluster's tables, under the call's name, and actors look it up once.
"""

from __future__ import annotations

import functools

from ray.exceptions import RayError

from sunglint.engines.ray import internals

PUBLISH_AFTER = 100
"""How many calls make a method busy."""


def publish(actor_id: str, name: str, header: bytes) -> bool:
    """Return whether `name` now stands for `header`. The first header to take a name keeps it."""
    key = _key(actor_id, name)
    try:
        internals.remember(key, header, overwrite=False)
        return internals.recall(key) == header
    except RayError:
        return False


@functools.lru_cache(maxsize=4096)
def look_up(actor_id: str, name: str) -> bytes:
    header = internals.recall(_key(actor_id, name))
    assert header is not None
    return header


def _key(actor_id: str, name: str) -> str:
    # By job, so that the tables do not grow with the number of actors.
    return f"header/{internals.job_of_actor(actor_id)}/{name}"
