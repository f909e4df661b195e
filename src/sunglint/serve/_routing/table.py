"""The routing table that the controller publishes, and which replicas a caller takes from it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from msgspec import Struct


class Address(Struct, frozen=True):
    node_id: str
    path: str
    """A Unix socket, for callers on the same machine."""
    tcp: tuple[str, int] | None = None
    """For callers on other nodes, where those can be other machines."""


class Audience(Enum):
    """Who may send a replica new requests."""

    ANYONE = "anyone"
    OWN_VERSION = "own version"
    NOBODY = "nobody"


class ReplicaRoute(Struct, frozen=True):
    replica_id: str
    deployment: str
    version: str
    is_ingress: bool
    audience: Audience
    address: Address
    max_ongoing_requests: int


class AppRoutes(Struct, frozen=True):
    route_prefix: str | None
    ingress: str | None
    version: str | None
    """The version that the application is moving to, or has reached."""
    deployments: dict[str, str | None]
    """Those that take requests, each with the reason if its replicas cannot start."""
    replicas: tuple[ReplicaRoute, ...]


class Table(Struct, frozen=True):
    revision: int = -1
    secret: bytes = b""
    """What callers and replicas prove to each other that they know."""
    apps: dict[str, AppRoutes] = {}


class Destination(NamedTuple):
    app: str
    deployment: str | None = None
    """None for whichever deployment is the application's ingress."""
    version: str | None = None
    """Set in a handle that was bound into a deployment, so that versions do not mix."""

    def __str__(self) -> str:
        app = f"application {self.app!r}"
        return app if self.deployment is None else f"deployment {self.deployment!r} of {app}"


class Choice(NamedTuple):
    usable: tuple[ReplicaRoute, ...] = ()
    alive: frozenset[str] = frozenset()
    """The ids of all replicas that may still answer what they were sent."""
    exists: bool = False
    error: str | None = None
    """Why it is no use to wait for a replica."""


def choose(table: Table, destination: Destination) -> Choice:
    app = table.apps.get(destination.app)
    if app is None:
        return Choice()
    name = destination.deployment
    replicas = [r for r in app.replicas if (r.is_ingress if name is None else r.deployment == name)]
    usable = tuple(
        r for r in replicas if r.version == destination.version and r.audience != Audience.NOBODY
    )
    # A caller of the coming version waits for its own; one of a past version takes what there is.
    if not usable and (destination.version is None or destination.version != app.version):
        usable = tuple(r for r in replicas if r.audience == Audience.ANYONE)
    name = name or app.ingress or ""
    return Choice(
        usable,
        alive=frozenset(r.replica_id for r in replicas),
        exists=bool(usable) or name in app.deployments,
        error=None if usable else app.deployments.get(name),
    )
