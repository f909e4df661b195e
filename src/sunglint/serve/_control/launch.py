"""Finding the controller of this session, and starting one."""

from __future__ import annotations

from typing import Any

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.serve._control.wards import NAMESPACE, actor_class

CONTROLLER_NAME = "SERVE_CONTROLLER"
_MAX_PENDING_CALLS = 100_000
_HEAD = "node:__internal_head__"


def find_controller(engine: Engine) -> ActorHandle[Any] | None:
    found = engine.find_actor(CONTROLLER_NAME, NAMESPACE)
    return None if found is None else ActorHandle(*found)


def start_controller(engine: Engine) -> ActorHandle[Any]:
    """A call on it waits through a restart, and fails only once it has gone for good."""
    from sunglint.serve._control.controller import ServeController

    # Its state is on its node's disk, and the head is the one node that lasts as long as a cluster.
    heads = (node.node_id for node in engine.nodes() if node.alive and node.total.get(_HEAD))
    home = NodeAffinitySchedulingStrategy(next(heads, engine.identity().node_id), soft=False)
    controller = actor_class(ServeController).options(
        name=CONTROLLER_NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=_MAX_PENDING_CALLS,
        scheduling_strategy=home,
    )
    return controller.remote()
