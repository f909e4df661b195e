"""Whether replicas fit on the nodes, and the wording when they do not. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sunglint.core.engine import NodeInfo
from sunglint.core.resources import UNITS, describe_resources
from sunglint.core.specs import Placement
from sunglint.serve._definition.specs import DeploymentSpec


class Need(NamedTuple):
    app: str
    deployment: DeploymentSpec
    replicas: int


class Room:
    """What is left of each node that takes new work, as replicas are counted against it."""

    def __init__(self, nodes: Iterable[NodeInfo], *, free_now: bool = False) -> None:
        self._labels: dict[str, dict[str, str]] = {}
        self._left: dict[str, dict[str, int]] = {}
        self._matching: dict[Placement, list[str]] = {}
        self._held: Counter[tuple[str, str, str]] = Counter()
        self._used: Counter[tuple[str, str, str]] = Counter()
        """What each application's replicas hold, by node, application and resource."""
        for node in nodes:
            if node.alive and node.drain_deadline is None:
                amounts = node.available if free_now else node.total
                self._labels[node.node_id] = node.labels
                self._left[node.node_id] = {k: round(v * UNITS) for k, v in amounts.items()}

    def take(self, app: str, deployment: DeploymentSpec) -> bool:
        """Count a replica against the first node that has room for it."""
        needs, limit = deployment.placement.resources, deployment.max_replicas_per_node
        for node_id in self.matching(deployment.placement):
            left = self._left[node_id]
            if all(left.get(name, 0) >= round(amount * UNITS) for name, amount in needs) and (
                limit is None or self._held[node_id, app, deployment.name] < limit
            ):
                self.hold(app, deployment, node_id)
                return True
        return False

    def hold(self, app: str, deployment: DeploymentSpec, node_id: str, replicas: int = 1) -> None:
        """Count replicas against the node that they are on."""
        if (left := self._left.get(node_id)) is not None:
            self._held[node_id, app, deployment.name] += replicas
            for name, amount in deployment.placement.resources:
                left[name] = left.get(name, 0) - replicas * round(amount * UNITS)
                self._used[node_id, app, name] += replicas * round(amount * UNITS)

    def reserve(self, needs: Iterable[Need]) -> None:
        """Set aside what these would need, beyond what their application's replicas would free."""
        freed = self._used.copy()
        for app, deployment, replicas in _hardest_first(needs):
            units = {name: round(amount * UNITS) for name, amount in deployment.placement.resources}
            for _ in range(replicas if units else 0):
                choices = []
                for node_id in self.matching(deployment.placement):
                    lack = {k: max(v - freed[node_id, app, k], 0) for k, v in units.items()}
                    if all(self._left[node_id].get(k, 0) >= v for k, v in lack.items()):
                        choices.append((sum(lack.values()), node_id, lack))
                if not choices:
                    break
                _, node_id, lack = min(choices)
                for name, amount in lack.items():
                    self._left[node_id][name] -= amount
                    freed[node_id, app, name] -= units[name] - amount

    def matching(self, placement: Placement) -> list[str]:
        if placement not in self._matching:
            self._matching[placement] = [
                node_id
                for node_id, labels in self._labels.items()
                if any(selector.matches(labels) for selector in placement.selectors)
            ]
        return self._matching[placement]

    def left_for(self, placement: Placement) -> str:
        nodes = [self._left[node_id] for node_id in self.matching(placement)]
        return describe_resources(
            (name, sum(max(left.get(name, 0), 0) for left in nodes) / UNITS)
            for name, _ in placement.resources
        )


def shortfall(
    wanted: Iterable[Need], others: Iterable[Need], nodes: Sequence[NodeInfo]
) -> str | None:
    """Say why `wanted` cannot run beside the `others`, even with nothing else on the nodes."""
    room = Room(nodes)
    for app, deployment, replicas in _hardest_first(others):
        for _ in range(replicas):
            if not room.take(app, deployment):
                break
    for app, deployment, replicas in _hardest_first(wanted):
        before = room.left_for(deployment.placement)
        if not all(room.take(app, deployment) for _ in range(replicas)):
            return no_room(deployment, replicas, nodes, before)
    return None


def no_room(deployment: DeploymentSpec, count: int, nodes: Sequence[NodeInfo], left: str) -> str:
    placement, limit = deployment.placement, deployment.max_replicas_per_node
    whole = Room(nodes)
    matching = whole.matching(placement)
    if not matching:
        wanted = " or ".join(str(selector.to_dict()) for selector in placement.selectors)
        which = f"labelled {wanted}" if all(placement.selectors) else "that is not draining"
        return f"Deployment {deployment.name!r} needs a node {which}, and there is none."
    if limit is not None and (count > limit * len(matching) or not placement.resources):
        return (
            f"Deployment {deployment.name!r} needs {-(-count // limit)} nodes for {count} replicas "
            f"with max_replicas_per_node={limit}, and has {len(matching)}. Raise that limit, or "
            "ask for fewer replicas."
        )
    total = whole.left_for(placement)
    need = describe_resources(placement.resources)
    setting = "num_replicas" if deployment.autoscaling_config is None else "the number of replicas"
    return (
        f"Deployment {deployment.name!r} needs "
        + (f"{need} for its replica. " if count == 1 else f"{need} for each of {count} replicas. ")
        + ("Its node has" if len(matching) == 1 else f"Its {len(matching)} nodes together have")
        + (f" {total}. " if left == total else f" {total}, and other work leaves {left}. ")
        + f"Lower {setting}, or ask for less in ray_actor_options, where num_cpus may be 0."
    )


def _hardest_first(needs: Iterable[Need]) -> list[Need]:
    def difficulty(need: Need) -> tuple[bool, bool, int, float]:
        placement, limit = need.deployment.placement, need.deployment.max_replicas_per_node
        amounts = dict(placement.resources)
        return all(placement.selectors), limit is not None, len(amounts), amounts.get("CPU", 0)

    return sorted(needs, key=difficulty, reverse=True)
