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
        """The id of the driver's job, which all the work that it starts shares."""
        return self._identity.job_id

    def get_node_id(self) -> str:
        """The id of the node that runs this code, as in `nodes()`."""
        return self._identity.node_id

    def get_worker_id(self) -> str:
        """The id of this process. A driver has one too."""
        return self._identity.worker_id

    def get_task_id(self) -> str | None:
        """The id of the running task or actor call; None in a driver."""
        return self._identity.task_id

    def get_task_name(self) -> str | None:
        """The task's `name` option, or else its function's name; None in a driver."""
        return self._identity.task_name

    def get_task_function_name(self) -> str | None:
        """The name of the task's function, whatever its `name` option; None in a driver."""
        return self._identity.function_name

    def get_actor_id(self) -> str | None:
        """The id of the calling actor; None outside one."""
        return self._identity.actor_id

    def get_actor_name(self) -> str | None:
        """The actor's name; "" if it has none, and None outside an actor."""
        identity = self._identity
        return None if identity.actor_id is None else identity.actor_name or ""

    def get_placement_group_id(self) -> str | None:
        """The id of the group in which this task or actor runs, or None."""
        placement = self._identity.placement
        return None if placement is None else placement.group_id

    def get_assigned_resources(self) -> dict[str, float]:
        """What this task or actor holds. A driver holds nothing."""
        placement = self._identity.placement
        return {} if placement is None else dict(placement.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """The GPUs that this task or actor holds, under "GPU", which is the only key."""
        return {"GPU": list(self._identity.gpu_ids)}

    def get_node_labels(self) -> dict[str, str]:
        """The labels that a `label_selector` is matched against on this node."""
        own = self.get_node_id()
        return next(node.labels for node in session.engine().nodes() if node.node_id == own)

    def get_session_name(self) -> str:
        """The name under which the history keeps this session."""
        return session.engine().session.name

    def get_temp_dir(self) -> str:
        """The session's folder for temporary files. Keep nothing in it that must last."""
        return session.engine().session.temp_dir

    def is_canceled(self) -> bool:
        """Whether `cancel` has been called on the current task."""
        return self._identity.cancelled

    @property
    def namespace(self) -> str:
        """Where `get_actor` looks, and where named actors go, unless they are given another."""
        return self._identity.namespace

    @property
    def runtime_env(self) -> dict[str, Any]:
        """The environment in force, with what it has inherited, as a new dict."""
        return as_dict(self._identity.environment)

    @property
    def gcs_address(self) -> str:
        """The address to give to `init` in order to join this session."""
        return session.engine().session.address

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether the calling actor has been restarted, and so has lost its earlier state."""
        return self._identity.actor_restarts > 0

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        """Whether the work that this code starts goes into its placement group by default."""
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
