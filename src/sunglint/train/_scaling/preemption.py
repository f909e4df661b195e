"""What a run knows of the nodes that are being taken from it. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from sunglint.core.engine import NodeInfo
from sunglint.train._errors import NODE_LOSS, TrainingFailedError, name_ranks
from sunglint.train._faults import Fault, FaultKind

UNKNOWN_NOTICE_S = 120.0
"""How long a node is expected to last if it names no deadline."""


@dataclass(frozen=True)
class PreemptionInfo:
    """The workers' nodes that are about to go, and when the first does, in Unix milliseconds."""

    deadline_ms: int | None
    preempted_node_to_ranks: dict[str, list[int]]

    @property
    def preempted_node_ids(self) -> list[str]:
        """The nodes that are about to go, sorted."""
        return sorted(self.preempted_node_to_ranks)

    @property
    def preempted_ranks(self) -> list[int]:
        """The world ranks on those nodes, in rising order."""
        return sorted(rank for ranks in self.preempted_node_to_ranks.values() for rank in ranks)

    def __str__(self) -> str:
        if self.deadline_ms is None:
            return f"{_name_nodes(self)} will be preempted soon."
        at = datetime.fromtimestamp(self.deadline_ms / 1000)
        return f"{_name_nodes(self)} will be preempted at {at:%H:%M:%S}."


class PreemptionError(TrainingFailedError):
    """Workers' nodes were taken away.

    `drain_timed_out` says that the workers were still running at the deadline, and were stopped.
    """

    def __init__(
        self,
        preemption_info: PreemptionInfo,
        drain_timed_out: bool = False,
        *,
        announced: bool = True,
    ) -> None:
        were = "were" if len(preemption_info.preempted_node_ids) > 1 else "was"
        fate = f"{were} preempted" if announced else f"{were} lost"
        super().__init__(f"{_name_nodes(preemption_info)} {fate}.")
        self.preemption_info = preemption_info
        self.drain_timed_out = drain_timed_out
        cause = "preemption" if announced else NODE_LOSS
        self.fault = Fault(FaultKind.SYSTEM, cause, tuple(preemption_info.preempted_ranks))


def notice(
    known: PreemptionInfo | None,
    nodes: Sequence[NodeInfo],
    placed: Sequence[str],
    lost: Collection[str] = (),
) -> PreemptionInfo | None:
    """Add to what is known the draining nodes, and the `lost`. `placed` is each rank's node.

    A node stays in the notice once it has gone, although an engine may forget its drain.
    """
    draining = {n.node_id: n.drain_deadline for n in nodes if n.drain_deadline is not None}
    going = {*draining, *lost, *(known.preempted_node_ids if known else ())}
    ranks: dict[str, list[int]] = {}
    for rank, node_id in enumerate(placed):
        if node_id in going:
            ranks.setdefault(node_id, []).append(rank)
    # A deadline of 0 is a node's way to name none.
    deadlines = [round(at * 1000) for node_id in ranks if (at := draining.get(node_id))]
    if known and known.deadline_ms is not None:
        deadlines.append(known.deadline_ms)
    return PreemptionInfo(min(deadlines, default=None), ranks) if ranks else None


def last_moment(info: PreemptionInfo, noticed_at: float, grace_s: float) -> float:
    """The Unix time at which the workers are stopped."""
    if info.deadline_ms is None:
        return noticed_at + UNKNOWN_NOTICE_S + grace_s
    return info.deadline_ms / 1000 + grace_s


def _name_nodes(info: PreemptionInfo) -> str:
    ids = info.preempted_node_ids
    nodes = f"node{'s' if len(ids) > 1 else ''} {', '.join(ids)}"
    return f"The {nodes}, with {name_ranks(info.preempted_ranks)},"
