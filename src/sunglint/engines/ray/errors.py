"""Carries Sunglint's errors through Ray, and turns Ray's errors into Sunglint's."""

from __future__ import annotations

import pickle
import re
from typing import NamedTuple

from ray import exceptions as rays

from sunglint import exceptions as ours
from sunglint.core import pickling
from sunglint.engines.ray import internals

MISMATCH = "Sunglint cannot run on this node"
"""How the shipped package begins its refusal, which reaches us inside Ray's traceback text."""

GROUP_REMOVED = "placement group was removed"
"""In Ray's message and in ours."""

_RENAMED: dict[str, type[ours.RayError]] = {
    "LocalRayletDiedError": ours.NodeDiedError,
    "ReferenceCountingAssertionError": ours.ObjectLostError,
}

_ERROR_TYPES: dict[type[BaseException], str] = {
    ours.RayTaskError: "TASK_EXECUTION_EXCEPTION",
    ours.TaskCancelledError: "TASK_CANCELLED",
    ours.WorkerCrashedError: "WORKER_DIED",
    ours.ActorUnavailableError: "ACTOR_UNAVAILABLE",
    ours.RayActorError: "ACTOR_DIED",
    ours.OutOfMemoryError: "OUT_OF_MEMORY",
    ours.OutOfDiskError: "OUT_OF_DISK_ERROR",
    ours.NodeDiedError: "NODE_DIED",
    ours.RuntimeEnvSetupError: "RUNTIME_ENV_SETUP_FAILED",
    ours.TaskUnschedulableError: "TASK_UNSCHEDULABLE_ERROR",
    ours.ActorUnschedulableError: "ACTOR_UNSCHEDULABLE_ERROR",
    ours.TaskPlacementGroupRemoved: "TASK_PLACEMENT_GROUP_REMOVED",
    ours.ActorPlacementGroupRemoved: "ACTOR_PLACEMENT_GROUP_REMOVED",
    ours.OwnerDiedError: "OWNER_DIED",
    ours.ObjectLostError: "OBJECT_LOST",
    BaseException: "SYSTEM_ERROR",
}


class Origin(NamedTuple):
    """What the caller knows of a call, and Ray's errors leave out."""

    name: str = "A task"
    max_retries: int = 0
    refusal: str | None = None
    """Why no node can run it."""


class Failure(Exception):
    """What a call raises towards Ray. It always unpickles, whatever the error inside it does."""

    @classmethod
    def of(cls, error: ours.RayError) -> Failure:
        return cls(str(error), pickling.dumps(error))

    def __str__(self) -> str:
        return str(self.args[0])


class RetryableFailure(Failure):
    """The error is among the call's `retry_exceptions`. Ray is told to retry this class."""


def constructor_error_key(actor_id: str) -> str:
    """Ray keeps only the text of a constructor's error, so the actor stores the error itself."""
    return f"constructor-error/{actor_id}"


def to_raise(error: BaseException, origin: Origin) -> BaseException:
    translated = translate(error, origin)
    if isinstance(translated, ours.RayTaskError):
        return translated.as_instanceof_cause()
    return translated


def translate(error: BaseException, origin: Origin) -> BaseException:
    if not isinstance(error, rays.RayError):
        return error
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    if mismatch := re.search(rf"ImportError: ({MISMATCH}.*)", text):
        return ours.RuntimeEnvSetupError(mismatch[1])
    if isinstance(error, rays.RayTaskError):
        return _task_error(error, text, origin)
    if isinstance(error, rays.RayActorError):
        return _actor_error(error, text)
    if isinstance(error, rays.TaskCancelledError):
        return ours.TaskCancelledError(error_message=f"{origin.name} was cancelled.")
    if isinstance(error, rays.WorkerCrashedError):
        attempts = origin.max_retries + 1
        return ours.WorkerCrashedError(
            f"{origin.name} failed after {attempts} attempt{'s' * (attempts != 1)}: its worker "
            "died. Ray does not report the signal; its logs for that worker may."
        )
    if isinstance(error, rays.TaskUnschedulableError | rays.ActorUnschedulableError):
        text = origin.refusal or text
        if GROUP_REMOVED in text:
            is_task = isinstance(error, rays.TaskUnschedulableError)
            return (ours.TaskPlacementGroupRemoved if is_task else ours.ActorPlacementGroupRemoved)(
                text
            )
    for kind in type(error).__mro__:
        if kind.__name__ in _RENAMED:
            return _RENAMED[kind.__name__](text)
        if kind.__name__ in ours.__all__ and kind is not rays.RayError:
            same: type[ours.RayError] = getattr(ours, kind.__name__)
            return same(text)
    return ours.RaySystemError(f"{type(error).__name__}: {text}")


def error_type(error: BaseException) -> str:
    """The history's name for one of Sunglint's errors."""
    return next(name for kind, name in _ERROR_TYPES.items() if isinstance(error, kind))


def _task_error(error: rays.RayTaskError, text: str, origin: Origin) -> BaseException:
    cause = error.cause
    if isinstance(cause, Failure):
        loaded: BaseException = pickle.loads(cause.args[1])
        return loaded
    if isinstance(cause, rays.TaskCancelledError):
        return translate(cause, origin)
    # Either an argument had failed, or Ray could not unpickle the arguments or pickle the result.
    cause = translate(cause, Origin("The task behind an argument"))
    if isinstance(cause, ours.RayTaskError):
        return cause
    return ours.RayTaskError(origin.name, text, cause)


def _actor_error(error: rays.RayActorError, text: str) -> BaseException:
    if isinstance(error, rays.ActorUnavailableError):
        return ours.ActorUnavailableError(text, error.actor_id)
    stored = None
    if error.actor_init_failed and error.actor_id:
        stored = internals.recall(constructor_error_key(error.actor_id))
    if stored is None:
        died = ours.ActorDiedError(
            actor_id=error.actor_id, error_msg=text, preempted=error.preempted
        )
        died.actor_init_failed = error.actor_init_failed
        return died
    cause: BaseException = pickle.loads(stored)
    if not isinstance(cause, ours.RayTaskError):
        return cause
    message = "The actor died because its constructor raised an error."
    return ours.ActorDiedError(cause, actor_id=error.actor_id, error_msg=message)
