"""Does a small job on the nodes of workers that cannot do it themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sunglint.core import objects, session
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy

A = TypeVar("A")
T = TypeVar("T")

_PATIENCE_S = 15.0


def run_on_nodes(job: Callable[[A], T], calls: Mapping[int, tuple[str, A]]) -> dict[int, T]:
    """`calls` has a node and an argument for each rank. Return the values of those that succeed."""
    if not calls:
        return {}
    engine, values = session.engine(), {}
    alive = {node.node_id for node in engine.nodes() if node.alive}
    own = engine.identity().node_id
    refs: dict[ObjectRef[Any], int] = {}
    for rank, (node_id, argument) in calls.items():
        if engine.capabilities.shared_disk or node_id == own:
            with contextlib.suppress(Exception):
                values[rank] = job(argument)
        elif node_id in alive:
            pinned = NodeAffinitySchedulingStrategy(node_id, soft=False)
            task = remote(num_cpus=0, max_retries=0, scheduling_strategy=pinned)(job)
            refs[task.remote(argument)] = rank
    ended, late = objects.wait([*refs], num_returns=len(refs), timeout=_PATIENCE_S)
    for ref in late:
        objects.cancel(ref, force=True)
    for ref in ended:
        with contextlib.suppress(Exception):
            values[refs[ref]] = objects.get(ref)
    return values
