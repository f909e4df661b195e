"""Whether replicas fit on the nodes, and the wording when they do not. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sunglint.core.engine import NodeInfo
from sunglint.core.resources import UNITS, describe_resources
from sunglint.core.specs import Placement
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec


class Room:
    """What is left of each live node, as replicas are counted against it."""

    def __init__(self, nodes: Iterable[NodeInfo], *, free_now: bool = False) -> None:
        self._labels: dict[str, dict[str, str]] = {}
        self._left: dict[str, dict[str, int]] = {}
        for node in nodes:
            if node.alive:
                amounts = node.available if free_now else node.total
                self._labels[node.node_id] = node.labels
                self._left[node.node_id] = {k: round(v * UNITS) for k, v in amounts.items()}

    def take(self, placement: Placement, node_id: str | None = None) -> bool:
        """Count a replica against its node, or against the first that has room for it."""
        needs = [(name, round(amount * UNITS)) for name, amount in placement.resources]
        for candidate in self.matching(placement) if node_id is None else [node_id]:
            left = self._left.get(candidate)
            if left is not None and all(left.get(name, 0) >= units for name, units in needs):
                for name, units in needs:
                    left[name] -= units
                return True
        return False

    def matching(self, placement: Placement) -> list[str]:
        return [
            node_id
            for node_id, labels in self._labels.items()
            if any(selector.matches(labels) for selector in placement.selectors)
        ]

    def left_for(self, placement: Placement) -> str:
        nodes = [self._left[node_id] for node_id in self.matching(placement)]
        return describe_resources(
            (name, sum(left.get(name, 0) for left in nodes) / UNITS)
            for name, _ in placement.resources
        )


def shortfall(app: AppSpec, others: Iterable[AppSpec], nodes: Sequence[NodeInfo]) -> str | None:
    """Say why `app` cannot run beside the `others`, even with nothing else on the nodes."""
    room = Room(nodes)
    for deployment in _hardest_first(d for other in others for d in other.deployments):
        for _ in range(deployment.num_replicas):
            room.take(deployment.placement)
    for deployment in _hardest_first(app.deployments):
        before = room.left_for(deployment.placement)
        if not all(room.take(deployment.placement) for _ in range(deployment.num_replicas)):
            return no_room(deployment, nodes, before)
    return None


def no_room(deployment: DeploymentSpec, nodes: Sequence[NodeInfo], left: str) -> str:
    placement, count = deployment.placement, deployment.num_replicas
    whole = Room(nodes)
    matching = whole.matching(placement)
    if not matching:
        wanted = " or ".join(str(selector.to_dict()) for selector in placement.selectors)
        return f"Deployment {deployment.name!r} needs a node labelled {wanted}, and there is none."
    total = whole.left_for(placement)
    need = describe_resources(placement.resources)
    return (
        f"Deployment {deployment.name!r} needs "
        + (f"{need} for its replica. " if count == 1 else f"{need} for each of {count} replicas. ")
        + ("Its node has" if len(matching) == 1 else f"Its {len(matching)} nodes together have")
        + (f" {total}. " if left == total else f" {total}, and other work leaves {left}. ")
        + "Lower num_replicas, or ask for less in ray_actor_options, where num_cpus may be 0."
    )


def _hardest_first(deployments: Iterable[DeploymentSpec]) -> list[DeploymentSpec]:
    def difficulty(deployment: DeploymentSpec) -> tuple[bool, int, float]:
        placement = deployment.placement
        amounts = dict(placement.resources)
        return all(placement.selectors), len(amounts), amounts.get("CPU", 0)

    return sorted(deployments, key=difficulty, reverse=True)
