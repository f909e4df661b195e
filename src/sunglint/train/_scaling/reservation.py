"""The resources of a group of workers, held in one placement group."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from sunglint.core import objects, session
from sunglint.core.cluster import available_resources, cluster_resources
from sunglint.core.placement_group import placement_group, remove_placement_group
from sunglint.core.refs import ObjectRef
from sunglint.core.resources import describe_resources
from sunglint.exceptions import NodeDiedError, PlacementGroupUnschedulableError
from sunglint.train._errors import NODE_LOSS
from sunglint.train._faults import FaultKind, blame
from sunglint.train._scaling.janitor import tagged
from sunglint.train._scaling.policy import GroupShape

logger = logging.getLogger("sunglint.train")

FIRST_WARNING_S = 5.0
_SLOW_START_S = 30.0


class Reservation:
    """Asks at once. Raises PlacementGroupUnschedulableError if the workers can never fit."""

    def __init__(self, shape: GroupShape, name: str = "") -> None:
        self._shape = shape
        try:
            self.placement = placement_group(
                [shape.resources] * len(shape.selectors),
                shape.strategy,
                tagged(name),
                bundle_label_selector=shape.selectors,
            )
        except PlacementGroupUnschedulableError as error:
            raise PlacementGroupUnschedulableError(
                f"{self._need()}; the session has {self._share_of(cluster_resources())}. Lower "
                f"num_workers or resources_per_worker, or loosen their placement.\n{error}"
            ) from None
        self.ready: ObjectRef[Any] = self.placement.ready()
        self._released = False

    def nodes(self) -> list[str]:
        """Each worker's node, or nothing while the request is not granted."""
        [group] = session.engine().groups(self.placement.id.hex())
        return [node for node in group.node_ids if node] if group.state == "CREATED" else []

    def granted_within(self, seconds: float) -> bool:
        return bool(objects.wait([self.ready], timeout=seconds)[0] or self.nodes())

    def wait(self) -> None:
        """Return once the request is granted, however long that takes."""
        objects.get(wait_aloud([self.ready], self._why_waiting, FIRST_WARNING_S))

    def await_actors(self, first_calls: list[ObjectRef[Any]]) -> None:
        """Return when each actor is up or has failed. Raise if a node goes first.

        The engine would wait for a node in its place, where a smaller group might start now.
        """
        engine, pending = session.engine(), list(first_calls)
        while pending and engine.capabilities.can_grow:
            changed = engine.nodes_changed()
            usable = {n.node_id for n in engine.nodes() if n.alive and n.drain_deadline is None}
            if not (reserved := self.nodes()) or not usable.issuperset(reserved):
                error = NodeDiedError("A node was lost or preempted while the workers started.")
                raise blame(error, FaultKind.SYSTEM, NODE_LOSS)
            while pending:
                ready = wait_aloud(
                    [changed, *pending],
                    lambda: f"{len(pending)} workers are still starting",
                    _SLOW_START_S,
                )
                if ready == changed:
                    break
                pending.remove(ready)

    def release(self) -> None:
        if not self._released:
            self._released = True
            remove_placement_group(self.placement)

    def _why_waiting(self) -> str:
        selectors = {str(selector) for selector in self._shape.selectors if selector}
        where = f" on nodes with {' and '.join(sorted(selectors))}" if selectors else ""
        if self._shape.strategy.startswith("STRICT"):
            where += f", placed by {self._shape.strategy}"
        return (
            f"{self._need()}{where}; the session has {self._share_of(cluster_resources())}, with "
            f"{self._share_of(available_resources())} free"
        )

    def _need(self) -> str:
        size = len(self._shape.selectors)
        total = describe_resources((name, n * size) for name, n in self._shape.resources.items())
        return f"{size} workers need {total}" if size > 1 else f"1 worker needs {total}"

    def _share_of(self, amounts: dict[str, float]) -> str:
        return describe_resources((name, amounts.get(name, 0)) for name in self._shape.resources)


def wait_aloud(
    refs: list[ObjectRef[Any]], explain: Callable[[], str], patience_s: float
) -> ObjectRef[Any]:
    """Return the first ref that is ready, and say at growing intervals why none is."""
    waited_s = 0.0
    while not (ready := objects.wait(refs, timeout=patience_s)[0]):
        waited_s += patience_s
        logger.warning("Training has waited %.0f s: %s.", waited_s, explain())
        patience_s = min(waited_s, 600)
    return ready[0]
