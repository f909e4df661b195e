"""What running code can learn about itself."""

from __future__ import annotations

from typing import Any

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Identity
from sunglint.core.environment import as_dict


class RuntimeContext:
    """Describes the calling task, actor or driver, at the moment of each call."""

    @property
    def _identity(self) -> Identity:
        return session.engine().identity()

    def get_job_id(self) -> str:
        return self._identity.job_id

    def get_node_id(self) -> str:
        return self._identity.node_id

    def get_worker_id(self) -> str:
        return self._identity.worker_id

    def get_task_id(self) -> str | None:
        return self._identity.task_id

    def get_task_name(self) -> str | None:
        return self._identity.task_name

    def get_task_function_name(self) -> str | None:
        return self._identity.function_name

    def get_actor_id(self) -> str | None:
        return self._identity.actor_id

    def get_actor_name(self) -> str | None:
        """The actor's name; "" if it has none, and None outside an actor."""
        identity = self._identity
        return None if identity.actor_id is None else identity.actor_name or ""

    def get_placement_group_id(self) -> str | None:
        placement = self._identity.placement
        return None if placement is None else placement.group_id

    def get_assigned_resources(self) -> dict[str, float]:
        """What this task or actor holds. A driver holds nothing."""
        placement = self._identity.placement
        return {} if placement is None else dict(placement.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": list(self._identity.gpu_ids)}

    def get_node_labels(self) -> dict[str, str]:
        own = self.get_node_id()
        return next(node.labels for node in session.engine().nodes() if node.node_id == own)

    def get_session_name(self) -> str:
        return session.engine().session.name

    def get_temp_dir(self) -> str:
        return session.engine().session.temp_dir

    def is_canceled(self) -> bool:
        """Whether `cancel` has been called on the current task."""
        return self._identity.cancelled

    @property
    def namespace(self) -> str:
        return self._identity.namespace

    @property
    def runtime_env(self) -> dict[str, Any]:
        return as_dict(self._identity.environment)

    @property
    def gcs_address(self) -> str:
        """The address to give to `init` in order to join this session."""
        return session.engine().session.address

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return self._identity.actor_restarts > 0

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        placement = self._identity.placement
        return placement is not None and placement.capture_children

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """A handle to the calling actor. It does not keep the actor alive."""
        if found := session.engine().current_actor():
            return ActorHandle(*found)
        raise RuntimeError("current_actor is only available inside an actor.")


def get_runtime_context() -> RuntimeContext:
    """Return the context of the calling task, actor or driver."""
    return RuntimeContext()


def get_gpu_ids() -> list[int | str]:
    """The GPUs that this task or actor was given, as they appear in CUDA_VISIBLE_DEVICES."""
    return [int(gpu) if gpu.isdigit() else gpu for gpu in session.engine().identity().gpu_ids]
