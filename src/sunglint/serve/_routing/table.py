"""The routing table that the controller publishes, and which replicas a caller takes from it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from msgspec import Struct, field

from sunglint.serve._definition.settings import BackpressureConfig, LoggingConfig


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


class DeploymentRoute(Struct, frozen=True):
    """What a router needs to know of a deployment, apart from its replicas."""

    error: str | None = None
    """Why its replicas cannot start."""
    max_queued_requests: int = -1
    backpressure: BackpressureConfig = field(default_factory=BackpressureConfig)
    autoscales: bool = False
    """Its callers report their load, and it may rightly have no replica while calls wait."""
    logging_config: LoggingConfig | None = None
    """Its own, or else its application's."""


class AppRoutes(Struct, frozen=True):
    route_prefix: str | None
    ingress: str | None
    version: str | None
    """The version of the code that the application is moving to, or has reached."""
    deployments: dict[str, DeploymentRoute]
    """Those that take requests."""
    replicas: tuple[ReplicaRoute, ...]
    closed: bool = False
    """It has been deleted, and takes new calls only from its own replicas."""


class Table(Struct, frozen=True):
    revision: int = -1
    secret: bytes = b""
    """What callers and replicas prove to each other that they know."""
    apps: dict[str, AppRoutes] = {}
    logging_config: LoggingConfig | None = None
    """What `serve.start` was given."""


LAST_TABLE = Table(revision=2**62)
"""Says that Serve has stopped."""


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
    name: str = ""
    """The deployment's, which a destination need not give."""
    deployment: DeploymentRoute = DeploymentRoute()
    closed: bool = False
    """New calls are refused. Those that wait already may go on waiting."""

    @property
    def worth_waiting(self) -> bool:
        return self.exists and self.error is None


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
        # A replica that was kept through a deploy still reaches its callees while it stops.
        if not usable and destination.version is not None:
            usable = tuple(r for r in replicas if r.audience != Audience.NOBODY)
    name = name or app.ingress or ""
    deployment = app.deployments.get(name) or DeploymentRoute()
    return Choice(
        usable,
        alive=frozenset([r.replica_id for r in app.replicas]),
        exists=bool(usable) or name in app.deployments,
        error=None if usable else deployment.error,
        name=name,
        deployment=deployment,
        closed=app.closed and destination.version is None,
    )
