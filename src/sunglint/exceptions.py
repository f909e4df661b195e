"""The errors that Sunglint raises, under Ray's names."""

from __future__ import annotations

from typing import Any

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorHandleNotFoundError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AuthenticationError",
    "GetTimeoutError",
    "NodeDiedError",
    "ObjectFetchTimedOutError",
    "ObjectFreedError",
    "ObjectLostError",
    "ObjectReconstructionFailedError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PendingCallsLimitExceeded",
    "PlacementGroupUnschedulableError",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    "TaskUnschedulableError",
    "UnserializableException",
    "WorkerCrashedError",
]


class RayError(Exception):
    """The base of Sunglint's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with `args`, which subclasses need not accept.
        from sunglint.core.remote_errors import reduce_exception

        return reduce_exception(self)


class RayTaskError(RayError):
    """A task's own code raised `cause`.

    `get` raises an error that is an instance of both this class and the cause's.
    """

    def __init__(
        self,
        function_name: str,
        traceback_str: str,
        cause: BaseException,
        proctitle: str | None = None,
        pid: int | None = None,
        ip: str | None = None,
        actor_repr: str | None = None,
        actor_id: str | None = None,
    ) -> None:
        super().__init__(function_name, traceback_str)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.pid = pid
        self.ip = ip
        self.actor_repr = actor_repr
        self._actor_id = actor_id

    def as_instanceof_cause(self) -> BaseException:
        """Return this error in a form that `except type(self.cause)` catches too."""
        from sunglint.core.remote_errors import as_instance_of_cause

        return as_instance_of_cause(self)

    def __str__(self) -> str:
        return f"{self.function_name}() failed (pid={self.pid}):\n{self.traceback_str.rstrip()}"


class TaskCancelledError(RayError):
    """The task was cancelled."""

    def __init__(self, task_id: Any = None, error_message: str | None = None) -> None:
        super().__init__(error_message or "The task was cancelled.")
        self.task_id = task_id
        self.error_message = error_message


class RayActorError(RayError):
    """A call failed because of its actor's state, not because the method raised."""

    def __init__(
        self,
        actor_id: str | None = None,
        error_msg: str = "The actor died before it finished this call.",
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(error_msg)
        self.actor_id = actor_id
        self.error_msg = error_msg
        self.actor_init_failed = actor_init_failed
        self.preempted = preempted


class ActorDiedError(RayActorError):
    """The actor is dead for good. If its constructor raised, `cause` holds that error."""

    def __init__(
        self,
        cause: RayTaskError | None = None,
        *,
        actor_id: str | None = None,
        error_msg: str = "The actor died before it finished this call.",
        preempted: bool = False,
    ) -> None:
        message = error_msg if cause is None else f"{error_msg}\n{cause}"
        super().__init__(actor_id, message, cause is not None, preempted)
        self.cause = cause


class ActorUnavailableError(RayActorError):
    """The actor was lost during this call, and is restarting."""

    def __init__(self, error_message: str, actor_id: str | None = None) -> None:
        super().__init__(actor_id, error_message)


class WorkerCrashedError(RayError):
    """The task's process died on every attempt."""


class OutOfMemoryError(RayError):
    """The task's process was killed for want of memory."""


class NodeDiedError(RayError):
    """The node under the task was lost."""


class ObjectStoreFullError(RayError):
    """There is no room for an object."""


class OutOfDiskError(RayError):
    """An object fits neither in shared memory nor on disk."""


class RuntimeEnvSetupError(RayError):
    """The `runtime_env` cannot be provided."""


class TaskUnschedulableError(RayError):
    """No node can ever run the task."""


class ActorUnschedulableError(RayError):
    """No node can ever hold the actor."""


class PlacementGroupUnschedulableError(RayError):
    """The nodes can never hold the placement group's bundles."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed."""


class ActorPlacementGroupRemoved(RayError):
    """The actor's placement group was removed before the actor started."""


class PendingCallsLimitExceeded(RayError):
    """The actor already has `max_pending_calls` unfinished calls from this process."""


class UnserializableException(RayError):
    """Stands in for a remote exception whose class cannot be loaded here."""


class RaySystemError(RayError):
    """The engine itself failed, or the session has ended."""


class ObjectLostError(RayError):
    """The value behind a ref no longer exists."""


class OwnerDiedError(ObjectLostError):
    """The process that owned the object died."""


class ObjectFreedError(ObjectLostError):
    """The object was freed."""


class ObjectFetchTimedOutError(ObjectLostError):
    """The object could not be fetched in time."""


class ObjectReconstructionFailedError(ObjectLostError):
    """The object was lost and could not be computed again."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` reached its timeout."""


class AuthenticationError(RayError, ConnectionError):
    """The cluster refused this process's credentials."""


class ActorAlreadyExistsError(ValueError, RayError):
    """An actor of that name exists in the namespace."""


class ActorHandleNotFoundError(ValueError, RayError):
    """The handle belongs to a session that has ended."""
