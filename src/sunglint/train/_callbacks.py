"""The hooks of a run, and the one manager that calls them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sunglint.train._errors import add_note, describe

if TYPE_CHECKING:
    from sunglint.train._checkpoint import Checkpoint
    from sunglint.train._config import RunConfig, ScalingConfig
    from sunglint.train._state_machine import Announce
    from sunglint.train._worker_group import WorkerGroup
    from sunglint.train.backend import BackendConfig


@dataclass(frozen=True)
class TrainRunContext:
    run_id: str
    run_config: RunConfig
    train_loop_config: dict[str, Any] | None
    scaling_config: ScalingConfig
    backend_config: BackendConfig


class UserCallback:
    """Subclass this for `RunConfig.callbacks`. Hooks run in the process that called `fit()`.

    A hook that raises ends the run with a ControllerError.
    """

    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> None:
        """Every rank has reported, and the checkpoint is stored. `metrics` is in rank order."""

    def after_exception(
        self, run_context: TrainRunContext, worker_exceptions: dict[int, BaseException]
    ) -> None:
        """Workers raised or died while training. This comes before any restart."""


class RunCallback(UserCallback):
    """The further hooks that Train's own parts use."""

    def after_controller_state_update(self, entered: Announce) -> None:
        pass

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        """The workers know their ranks, and have not begun to train."""

    def after_worker_finish(self, rank: int) -> None:
        """One rank's training loop has returned."""

    def before_worker_group_shutdown(self, worker_group: WorkerGroup) -> None:
        """The group may have failed to start, and any of its workers may be dead."""

    def after_worker_group_shutdown(self) -> None:
        pass


def check_user_callback(callback: Any) -> None:
    if not isinstance(callback, UserCallback):
        raise TypeError(f"callbacks must be instances of UserCallback, not {callback!r}.")
    for hook in ("after_report", "after_exception"):
        if inspect.iscoroutinefunction(getattr(callback, hook)):
            name = f"{type(callback).__name__}.{hook}"
            raise TypeError(f"Sunglint does not support async hooks, and {name} is one.")


class CallbackManager:
    def __init__(self, callbacks: Sequence[UserCallback]) -> None:
        self._callbacks = callbacks

    def call(self, hook: str, **arguments: Any) -> None:
        """Call the hook on each callback in order, and stop at the first that raises."""
        for callback in self._callbacks:
            self._call_one(callback, hook, arguments)

    def call_all(self, hook: str, **arguments: Any) -> None:
        """For cleaning up: call it on every callback, in reverse, then raise the first error."""
        errors = []
        for callback in reversed(self._callbacks):
            try:
                self._call_one(callback, hook, arguments)
            except Exception as error:
                errors.append(error)
        if errors:
            for later in errors[1:]:
                add_note(errors[0], f"Then: {describe(later)}")
            raise errors[0]

    def _call_one(self, callback: UserCallback, hook: str, arguments: dict[str, Any]) -> None:
        is_own = isinstance(callback, RunCallback)
        if not is_own and not hasattr(UserCallback, hook):
            return
        try:
            getattr(callback, hook)(**arguments)
        except Exception as error:
            if not is_own:
                add_note(error, f"Raised by the callback {type(callback).__name__}.{hook}.")
            raise
