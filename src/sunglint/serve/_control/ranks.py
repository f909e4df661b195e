"""Numbers a deployment's replicas: overall, by node, and within each node. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sunglint.serve._control.state import Replica
from sunglint.serve._ids import ReplicaRank


def assign_ranks(placed: Sequence[Replica], *, close_gaps: bool) -> None:
    """A replica keeps its numbers where it can, and a replacement gets those that were freed."""
    by_node: dict[str | None, list[Replica]] = {}
    for replica in placed:
        by_node.setdefault(replica.node_id, []).append(replica)
    overall = _renumbered([r.rank.rank if r.rank else None for r in placed], close_gaps)
    ranks = dict(zip(placed, overall, strict=True))
    of_nodes = [next((r.rank.node_rank for r in on if r.rank), None) for on in by_node.values()]
    for node_rank, on_node in zip(_renumbered(of_nodes, close_gaps), by_node.values(), strict=True):
        local = _renumbered([r.rank.local_rank if r.rank else None for r in on_node], close_gaps)
        for replica, local_rank in zip(on_node, local, strict=True):
            old, new = replica.rank, (ranks[replica], node_rank, local_rank)
            if old is None or (old.rank, old.node_rank, old.local_rank) != new:
                replica.rank = ReplicaRank(*new)


def _renumbered(numbers: Sequence[int | None], close_gaps: bool) -> list[int]:
    """Give the lowest free numbers to those that have none, a taken one, or one past the end."""
    holders: dict[int, int] = {}
    for position, number in enumerate(numbers):
        if number is not None and not (close_gaps and number >= len(numbers)):
            holders.setdefault(number, position)
    kept = {position: number for number, position in holders.items()}
    free = (number for number in itertools.count() if number not in holders)
    return [kept[position] if position in kept else next(free) for position in range(len(numbers))]
