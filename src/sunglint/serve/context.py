"""Tells user code which replica it runs in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sunglint.serve._ids import DeploymentID, ReplicaID, ReplicaRank
from sunglint.serve.exceptions import RayServeException

__all__ = ["DeploymentID", "ReplicaContext", "ReplicaID", "ReplicaRank", "get_replica_context"]


@dataclass
class ReplicaContext:
    """`rank` and `world_size` follow the deployment as it is resized."""

    replica_id: ReplicaID
    servable_object: Any
    """The instance or the function. None until the constructor has returned."""
    rank: ReplicaRank
    world_size: int
    code_version: str
    _max_ongoing_requests: int
    gang_context: None = None

    @property
    def app_name(self) -> str:
        """The application's name, as it was given to `serve.run` or in the config file."""
        return self.replica_id.deployment_id.app_name

    @property
    def deployment(self) -> str:
        """The deployment's name within its application."""
        return self.replica_id.deployment_id.name

    @property
    def replica_tag(self) -> str:
        """The id that marks this replica's log lines and metrics."""
        return self.replica_id.unique_id


_current: ReplicaContext | None = None


def get_replica_context() -> ReplicaContext:
    """Describe this replica. It works from the constructor on, and on any thread."""
    if _current is None:
        raise RayServeException(
            "serve.get_replica_context() was called outside a replica. Call it from a "
            "deployment's constructor or one of its methods."
        )
    return _current


def _replica_tags() -> dict[str, str]:
    """The tags of a metric. They are empty outside a replica."""
    if _current is None:
        return dict.fromkeys(("deployment", "application", "replica"), "")
    return _current.replica_id._tags()
