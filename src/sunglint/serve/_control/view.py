"""What the autoscaler may know of a deployment. The reconciler makes these, and never reads one."""

from __future__ import annotations

from msgspec import Struct

from sunglint.serve._definition.specs import AppSpec, DeploymentSpec


class DeploymentView(Struct, frozen=True):
    """A deployment of the version that its application is moving to, or has reached."""

    app: AppSpec
    spec: DeploymentSpec
    """Neither spec has its `code`. Both are the same objects until the next deploy."""
    target: int
    ready: tuple[str, ...]
    """The replicas that take new requests from anyone, of whichever version."""
    starting: tuple[str, ...]
    leaving: tuple[str, ...]
    """Those that are finishing their requests. A replica in none of the three is dead."""
    startup_s: tuple[float, ...]
    """How long the last few replicas took from being asked for to being ready, oldest first."""
