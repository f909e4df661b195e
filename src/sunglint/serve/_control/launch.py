"""Finding the controller of this session, and starting one."""

from __future__ import annotations

from typing import Any

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.serve._control.wards import NAMESPACE, actor_class

CONTROLLER_NAME = "SERVE_CONTROLLER"
_MAX_PENDING_CALLS = 100_000


def find_controller(engine: Engine) -> ActorHandle[Any] | None:
    found = engine.find_actor(CONTROLLER_NAME, NAMESPACE)
    return None if found is None else ActorHandle(*found)


def start_controller(engine: Engine) -> ActorHandle[Any]:
    """A call on it waits through a restart, and fails only once it has gone for good."""
    from sunglint.serve._control.controller import ServeController

    # Here, so that the first ingress's loopback address is this program's.
    here = NodeAffinitySchedulingStrategy(engine.identity().node_id, soft=False)
    controller = actor_class(ServeController).options(
        name=CONTROLLER_NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=_MAX_PENDING_CALLS,
        scheduling_strategy=here,
    )
    return controller.remote()
