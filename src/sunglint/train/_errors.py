"""The errors that `fit()` raises, and how one is made from what went wrong."""

from __future__ import annotations

import dataclasses
import errno
import math
import re
import sys
import traceback
from collections.abc import Mapping

from sunglint.exceptions import (
    NodeDiedError,
    OutOfMemoryError,
    PlacementGroupUnschedulableError,
    RayActorError,
    RayError,
    RayTaskError,
)
from sunglint.train._faults import Fault, FaultKind, blame, blamed, stamped

NODE_LOSS = "node loss"
SETTINGS = "settings"

# The engines and torch tell these things only in words.
_SIGNAL = re.compile(r"was killed by (SIG\w+|signal \d+)")
_EXIT = re.compile(r"exited with (status \d+)")
_NODE_GONE = re.compile(r"\bnode\b[^.]* (has died|died|was (lost|removed|terminated|drained))")
_PEER_GONE = re.compile(
    r"^Dist(Backend|Network|Store)Error|^RuntimeError.*(gloo/transport|NCCL (error|communicator)"
    r"|Connection (closed|reset) by peer)"
)
_SYSTEM_ERRNOS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EIO), "disk"),
    errno.ESTALE: "storage",
    errno.ENOMEM: "memory",
}
_PYTHON_PRINTS_NOTES = sys.version_info >= (3, 11)


class TrainingFailedError(RayError):
    """The run ended without finishing. `fault` says whose fault that was."""

    fault = Fault(FaultKind.TRAINING_CODE, "unknown")

    def __str__(self) -> str:
        return "\n".join([super().__str__(), _blame_line(self.fault), *_unprinted_notes(self)])


class WorkerGroupError(TrainingFailedError):
    """Workers raised or died. `worker_failures` maps ranks to errors, the earliest first.

    `consequences` lists the ranks whose error only says that a collective lost another rank.
    """

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures
        self.consequences: tuple[int, ...] = ()
        if faults := {r: _fault_of(e, FaultKind.TRAINING_CODE) for r, e in worker_failures.items()}:
            first = next(iter(faults.values()))
            alike = tuple(rank for rank, fault in faults.items() if fault == first)
            self.fault = dataclasses.replace(first, ranks=alike)


class ControllerError(TrainingFailedError):
    """Something outside the training loop failed: placement, storage, a backend or a callback."""

    def __init__(self, controller_failure: BaseException) -> None:
        notes = _unprinted_notes(controller_failure)
        super().__init__("\n".join([_type_and_text(controller_failure), *notes]))
        self.controller_failure = controller_failure
        self.fault = _fault_of(controller_failure, FaultKind.SUNGLINT)
        self.__cause__ = controller_failure


def as_training_failure(error: BaseException) -> TrainingFailedError:
    return error if isinstance(error, TrainingFailedError) else ControllerError(error)


def worker_group_error(failures: Mapping[int, BaseException]) -> WorkerGroupError:
    """Build one error from what the calls to several ranks raised, in order of arrival."""
    echoes = {rank for rank, error in failures.items() if _PEER_GONE.search(_summary(error))}
    if len(echoes) == len(failures):
        echoes = set()

    def earliness(rank: int) -> tuple[bool, bool, float]:
        # The dead leave no time. They come first, since a death makes other ranks raise.
        error = failures[rank]
        return rank in echoes, not is_death(error), stamped(_original(error)) or math.inf

    ordered = sorted(failures, key=earliness)
    ranks_by_story: dict[str, list[int]] = {}
    for rank in ordered:
        consequence = f", as a consequence of rank {ordered[0]}'s failure," * (rank in echoes)
        ranks_by_story.setdefault(f"{consequence} {_story(failures[rank])}", []).append(rank)
    message = "\n\n".join(
        name_ranks(ranks).capitalize() + story for story, ranks in ranks_by_story.items()
    )
    for error in failures.values():
        if isinstance(error, RayTaskError) and isinstance(error.cause, RayError):
            # The rank is alive: this is about some task or actor of the loop's own.
            blame(error.cause, FaultKind.TRAINING_CODE, type(error.cause).__name__)
    group_error = WorkerGroupError(message, {rank: _original(failures[rank]) for rank in ordered})
    group_error.consequences = tuple(sorted(echoes))
    causes = tuple(rank for rank in group_error.fault.ranks if rank not in echoes)
    group_error.fault = dataclasses.replace(group_error.fault, ranks=causes)
    return group_error


def blame_caller(error: BaseException, kind: FaultKind, detail: str) -> None:
    """Like `blame`, for code that may have run something in the workers, and failed there."""
    blame(error, kind, detail)
    if isinstance(error, TrainingFailedError) and error.fault.kind is FaultKind.TRAINING_CODE:
        error.fault = Fault(kind, detail, error.fault.ranks)


def bad_setting(message: str) -> ValueError:
    """For a setting that is found wrong only once the run has begun."""
    return blame(ValueError(message), FaultKind.TRAINING_CODE, SETTINGS)


def is_death(error: BaseException) -> bool:
    """Whether a call failed because its actor is gone, and not because its code raised."""
    gone = isinstance(error, RayActorError | OutOfMemoryError | NodeDiedError)
    return gone and not isinstance(error, RayTaskError)


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"


def describe(error: BaseException) -> str:
    """The error's type, message and notes, without a traceback."""
    error = _original(error)
    return "\n".join([_type_and_text(error), *_notes(error)])


def headline(error: BaseException) -> str:
    return (str(error) or type(error).__name__).partition("\n")[0]


def add_note(error: BaseException, note: str) -> None:
    # BaseException.add_note came with Python 3.11.
    vars(error).setdefault("__notes__", []).append(note)


def attach(first: BaseException, later: BaseException) -> BaseException:
    """Keep a later error, whole, as a note on the first."""
    if later is not first:
        add_note(first, f"Then this failed too:\n{_traceback(later, chain=False)}")
    return first


def full_text(error: BaseException) -> str:
    """The error with every traceback that matters: a group's message holds its ranks'."""
    if isinstance(error, ControllerError) and error.fault.detail != NODE_LOSS:
        cause = _traceback(error.controller_failure)
        return "\n".join([cause, _blame_line(error.fault), *_notes(error)])
    if not isinstance(error, TrainingFailedError):
        return _traceback(error)
    text = "\n".join([error.args[0], _blame_line(error.fault), *_notes(error)])
    behind = error.__cause__
    return f"{text}\n{behind.args[0]}" if isinstance(behind, WorkerGroupError) else text


def _notes(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])


def _unprinted_notes(error: BaseException) -> list[str]:
    return [] if _PYTHON_PRINTS_NOTES else _notes(error)


def _traceback(error: BaseException, chain: bool = True) -> str:
    text = "".join(traceback.format_exception(error, chain=chain)).rstrip()
    notes = [] if isinstance(error, TrainingFailedError) else _unprinted_notes(error)
    return "\n".join([text, *notes])


def _type_and_text(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # A user's __str__ has a bug, which is not what the run failed of.
        return type(error).__name__


def _blame_line(fault: Fault) -> str:
    return f"The fault lies with {fault}."


def _original(error: BaseException) -> BaseException:
    return error.cause if isinstance(error, RayTaskError) else error


def _summary(error: BaseException) -> str:
    return describe(error).partition("\n")[0]


def _story(error: BaseException) -> str:
    if isinstance(error, RayTaskError):
        lines = [_summary(error), error.traceback_str.rstrip(), *_unprinted_notes(error.cause)]
        return "raised " + "\n".join(lines)
    if type(error.__cause__) is RayError:  # How a class that cannot be subclassed arrives.
        _, _, frames = str(error.__cause__).partition("\n")
        return f"raised {_summary(error)}\n{frames}"
    return f"died. {error}" if is_death(error) else f"failed with {describe(error)}"


def _fault_of(error: BaseException, running: FaultKind) -> Fault:
    """`running` is whose code was running, and is at fault unless the error says otherwise."""
    if (marked := blamed(error)) is not None:
        return marked
    if is_death(error):
        return _fault_of_death(error)
    error = _original(error)
    if isinstance(death := vars(error).get("_death"), RayActorError):  # Of a split's coordinator.
        return _fault_of_death(death)
    name = type(error).__name__
    if isinstance(error, MemoryError) or name == "OutOfMemoryError":  # Torch has one too.
        return Fault(FaultKind.SYSTEM, "memory")
    if isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS:
        return Fault(FaultKind.SYSTEM, _SYSTEM_ERRNOS[error.errno])
    if isinstance(error, PlacementGroupUnschedulableError):
        return Fault(FaultKind.SYSTEM, "resources")
    if isinstance(error, RayError) or (
        isinstance(error, OSError) and running is FaultKind.SUNGLINT
    ):
        return Fault(FaultKind.SYSTEM, name)
    return Fault(running, name)


def _fault_of_death(error: BaseException) -> Fault:
    text = str(error)
    if isinstance(error, OutOfMemoryError) or "memory ran out" in text:
        return Fault(FaultKind.SYSTEM, "memory")
    preempted = getattr(error, "preempted", False)
    if isinstance(error, NodeDiedError) or preempted or _NODE_GONE.search(text):
        return Fault(FaultKind.SYSTEM, NODE_LOSS)
    if found := _SIGNAL.search(text):
        return Fault(FaultKind.SYSTEM, found[1])
    if found := _EXIT.search(text):
        return Fault(FaultKind.TRAINING_CODE, f"exit {found[1]}")
    if "exit_actor" in text:
        return Fault(FaultKind.TRAINING_CODE, "exit_actor")
    return Fault(FaultKind.SYSTEM, "worker death")
