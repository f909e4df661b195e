"""Makes exceptions of the errors that arrive from the node."""

from __future__ import annotations

import builtins
import pickle

from sunglint import exceptions
from sunglint.core.ids import TaskID
from sunglint.engines.embedded import wire


def to_raise(error: wire.Error) -> BaseException:
    built = _build(error)
    return built.as_instanceof_cause() if isinstance(built, exceptions.RayTaskError) else built


def _build(error: wire.Error) -> BaseException:
    if isinstance(error, wire.Raised):
        raised: BaseException = pickle.loads(error.data)
        return raised
    cause = None if error.cause is None else _build(error.cause)
    subject = wire.hex_id(error.subject)
    match error.kind:
        case "RayTaskError":
            assert cause is not None
            text = f"It did not run, because an argument failed.\n{type(cause).__name__}: {cause}"
            return exceptions.RayTaskError(error.text, text, cause)
        case "ActorDiedError":
            if cause is not None and not isinstance(cause, exceptions.RayTaskError):
                cause = exceptions.RayTaskError("__init__", str(cause), cause)
            return exceptions.ActorDiedError(
                cause, actor_id=subject, error_msg=error.text, preempted=error.preempted
            )
        case "ActorUnavailableError":
            unavailable = exceptions.ActorUnavailableError(error.text, subject)
            unavailable.preempted = error.preempted
            return unavailable
        case "TaskCancelledError":
            return exceptions.TaskCancelledError(TaskID(subject), error.text)
        case "SessionEnded":
            return exceptions.RaySystemError(error.text)
        case "JobEnded":
            return exceptions.OwnerDiedError(error.text)
    kind: type[Exception] = getattr(exceptions, error.kind, None) or getattr(builtins, error.kind)
    return kind(error.text)
