"""How Ray's API names a deployment and a replica."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DeploymentID:
    """Names a deployment. A name alone is unique only within its application."""

    name: str
    app_name: str = "default"

    def __repr__(self) -> str:
        return f"Deployment(name={self.name!r}, app={self.app_name!r})"

    def _tags(self) -> dict[str, str]:
        return {"deployment": self.name, "application": self.app_name}


@dataclass(frozen=True)
class ReplicaID:
    """Names one replica of a deployment."""

    unique_id: str
    deployment_id: DeploymentID

    def __repr__(self) -> str:
        name, app = self.deployment_id.name, self.deployment_id.app_name
        return f"Replica(id={self.unique_id!r}, deployment={name!r}, app={app!r})"

    def _tags(self) -> dict[str, str]:
        """What marks this replica's metrics and log lines."""
        return self.deployment_id._tags() | {"replica": self.unique_id}


@dataclass(frozen=True)
class ReplicaRank:
    """A replica's place in its deployment, its node's place, and its place on that node."""

    rank: int
    node_rank: int
    local_rank: int
