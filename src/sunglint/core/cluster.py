"""The session's nodes and resources, in the shapes that Ray reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sunglint.core import session


def nodes() -> list[dict[str, Any]]:
    """One dict for each node that has ever been in the session."""
    return [
        {
            "NodeID": node.node_id,
            "Alive": node.alive,
            "alive": node.alive,
            "NodeManagerAddress": node.address,
            "NodeManagerHostname": node.hostname,
            "NodeName": node.address,
            "Resources": node.total if node.alive else {},
            "Labels": node.labels,
        }
        for node in session.engine().nodes()
    ]


def cluster_resources() -> dict[str, float]:
    """The resources of all live nodes together."""
    return _sum(node.total for node in session.engine().nodes() if node.alive)


def available_resources() -> dict[str, float]:
    """The resources that nothing holds. One that is used up is absent."""
    return _sum(node.available for node in session.engine().nodes() if node.alive)


def get_node_ip_address() -> str:
    """The address at which other nodes reach this one."""
    engine = session.engine()
    own = engine.identity().node_id
    return next(node.address for node in engine.nodes() if node.node_id == own)


def _sum(amounts: Iterable[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for each in amounts:
        for name, amount in each.items():
            total[name] = round(total.get(name, 0.0) + amount, 4)
    return {name: amount for name, amount in total.items() if amount > 0}
