"""The events that the reconciler takes, and the commands that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from sunglint.core.engine import NodeInfo
from sunglint.serve._control.state import Briefing
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Address


class Deploy(Struct):
    """All of it happens, or else all of it is refused. To repeat it changes nothing."""

    specs: Sequence[AppSpec]
    deleting: Sequence[str] = ()


class Delete(Struct):
    app: str


class Scale(Struct):
    app: str
    deployment: str
    count: int


class NodesChanged(Struct):
    nodes: Sequence[NodeInfo]


class ReplicaEvent(Struct):
    replica_id: str


class Stalled(ReplicaEvent):
    """It has no node yet, because others hold what it needs."""

    reason: str
    loading_s: float = 0.0
    """How long it waited for its template, before it asked for anything."""


class Placed(ReplicaEvent):
    node_id: str


class Ready(ReplicaEvent):
    address: Address


class Updated(ReplicaEvent):
    error: str | None = None
    """What its `reconfigure` raised."""


class Failed(ReplicaEvent):
    """Its constructor or health check raised, or its process died."""

    reason: str
    died: bool = False


class Stopped(ReplicaEvent):
    pass


Event = Deploy | Delete | Scale | NodesChanged | ReplicaEvent


class Start(Struct):
    """Find the replica a process. Answered by `Placed`. Any command may be answered by `Failed`."""

    replica_id: str
    app: str
    deployment: DeploymentSpec
    avoid: frozenset[str]


class Build(Struct):
    """Run its constructor. Answered by `Ready`."""

    replica_id: str
    app: AppSpec
    briefing: Briefing


class Watch(Struct):
    """Check its health from now on, by these settings."""

    replica_id: str
    deployment: DeploymentSpec


class Update(Struct):
    """Answered by `Updated`."""

    replica_id: str
    briefing: Briefing


class Stop(Struct):
    """Answered by `Stopped`, and by nothing else."""

    replica_id: str
    drain_s: float
    """How long it may take to finish its requests."""
    address: Address | None
    """None if it never got far enough to have any."""


class Record(Struct):
    kind: str
    app: str
    fields: dict[str, Any]


ReplicaCommand = Start | Build | Watch | Update | Stop
Command = ReplicaCommand | Record
