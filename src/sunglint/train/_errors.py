"""The errors that `fit()` raises."""

from __future__ import annotations

import traceback
from collections.abc import Mapping

from sunglint.exceptions import RayActorError, RayError, RayTaskError


class TrainingFailedError(RayError):
    """The run ended without finishing."""


class WorkerGroupError(TrainingFailedError):
    """Workers raised or died. `worker_failures` maps ranks to errors, the likeliest cause first."""

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures


class ControllerError(TrainingFailedError):
    """Something outside the training loop failed: placement, storage, a backend or a callback."""

    def __init__(self, controller_failure: BaseException) -> None:
        super().__init__(describe(controller_failure))
        self.controller_failure = controller_failure
        self.__cause__ = controller_failure


def worker_group_error(failures: Mapping[int, BaseException]) -> WorkerGroupError:
    """Build one error from what the calls to several ranks raised, in order of arrival.

    Deaths come first, since a death makes the other ranks' collectives raise.
    """
    ordered = sorted(failures.items(), key=lambda item: not is_death(item[1]))
    ranks_by_story: dict[str, list[int]] = {}
    for rank, error in ordered:
        ranks_by_story.setdefault(_story(error), []).append(rank)
    message = "\n\n".join(
        f"{name_ranks(ranks).capitalize()} {story}" for story, ranks in ranks_by_story.items()
    )
    originals = {
        rank: error.cause if isinstance(error, RayTaskError) else error for rank, error in ordered
    }
    return WorkerGroupError(message, originals)


def is_death(error: BaseException) -> bool:
    """Whether a call failed because its actor is gone, and not because its code raised."""
    return isinstance(error, RayActorError) and not isinstance(error, RayTaskError)


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"


def describe(error: BaseException) -> str:
    """The error's type, message and notes, without a traceback."""
    if isinstance(error, RayTaskError):
        error = error.cause
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def headline(error: BaseException) -> str:
    return (str(error) or type(error).__name__).partition("\n")[0]


def add_note(error: BaseException, note: str) -> None:
    # BaseException.add_note came with Python 3.11.
    vars(error).setdefault("__notes__", []).append(note)


def attach(first: BaseException, later: BaseException) -> BaseException:
    """Keep a later error, whole, as a note on the first."""
    if later is not first:
        text = "".join(traceback.format_exception(later, chain=False)).rstrip()
        add_note(first, f"Then this failed too:\n{text}")
    return first


def full_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def _story(error: BaseException) -> str:
    if isinstance(error, RayTaskError):
        summary = describe(error).partition("\n")[0]
        return f"raised {summary}\n{error.traceback_str.rstrip()}"
    return f"died. {error}" if is_death(error) else f"failed with {describe(error)}"
