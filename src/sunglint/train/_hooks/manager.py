"""The one door to every hook: it picks the callbacks, awaits what is async, and says who raised.

A hook is named by its definition, as in `manager.call(WorkerCallback.before_worker_shutdown)`,
because two kinds of callback have an `after_report`, each with arguments of its own.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec

from sunglint.train._errors import TrainingFailedError, add_note, attach, blame_caller
from sunglint.train._faults import FaultKind, blamed
from sunglint.train._hooks.event_loop import HookLoop
from sunglint.train.callback import (
    ControllerCallback,
    ExecutionGroupCallback,
    RayTrainCallback,
    ReplicaGroupCallback,
    ReportCallback,
    TrainContextCallback,
    TrainControllerState,
    UserCallback,
    WorkerCallback,
    WorkerGroupCallback,
)

P = ParamSpec("P")


class BuiltInCallback(RayTrainCallback):
    """Marks one of Train's own callbacks, and gives it further hooks.

    These keep the records and release resources, so each hears every hook even if another raises.
    """

    def after_run_state(self, entered: TrainControllerState) -> None:
        """Like `after_controller_state_update`, but also for INITIALIZING."""

    def after_failure(self, error: TrainingFailedError, text: str) -> None:
        """Any failure, whether retried, fatal or from cleaning up. `text` is the whole of it."""

    def after_step(self, step_s: dict[int, float]) -> None:
        """How long each rank worked for the report that `after_report` is about to be given."""

    def after_worker_finish(self, rank: int) -> None:
        """One rank's training loop has returned."""


_KINDS: tuple[type[RayTrainCallback], ...] = (
    UserCallback,
    ControllerCallback,
    ExecutionGroupCallback,
    WorkerGroupCallback,
    ReportCallback,
    WorkerCallback,
    TrainContextCallback,
    BuiltInCallback,
)
_KIND_OF_HOOK: dict[Callable[..., Any], type[RayTrainCallback]] = {
    hook: kind for kind in _KINDS for hook in vars(kind).values() if inspect.isfunction(hook)
}


def check_callback(callback: Any) -> None:
    if isinstance(callback, type) and issubclass(callback, _KINDS):
        raise TypeError(f"callbacks takes instances: write {callback.__name__}().")
    if isinstance(callback, ReplicaGroupCallback) and not isinstance(callback, WorkerGroupCallback):
        raise ValueError(
            f"{type(callback).__name__} is a ReplicaGroupCallback, whose hooks would never be "
            "called: Sunglint restarts a group as a whole. Subclass WorkerGroupCallback too."
        )
    if not isinstance(callback, _KINDS):
        raise TypeError(
            "callbacks must be instances of UserCallback, or of another class of "
            f"sunglint.train.callback, not {callback!r}."
        )


class CallbackManager:
    """Safe to use from several threads."""

    def __init__(self, callbacks: Sequence[RayTrainCallback]) -> None:
        self._listeners = {
            hook: [callback for callback in callbacks if isinstance(callback, kind)]
            for hook, kind in _KIND_OF_HOOK.items()
        }
        self.for_workers: list[RayTrainCallback] = [
            each for each in callbacks if isinstance(each, WorkerCallback | TrainContextCallback)
        ]
        """The callbacks of which each worker gets a copy."""
        self._loop = HookLoop()

    def call(
        self, hook: Callable[Concatenate[Any, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call the hook on each callback in order, up to the first that raises."""
        self._call_each(hook, args, kwargs, persevere=False)

    def ask(
        self,
        check: Callable[[Any], object],
        hook: Callable[Concatenate[Any, P], Any],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Any]:
        """Like `call`, and return the answers that are not empty. `check` refuses a bad one."""
        answers = []
        for callback in self._listeners[hook]:
            with _blaming(callback, hook.__name__):
                if answer := self.call_method(callback, hook.__name__, *args, **kwargs):
                    check(answer)
                    answers.append(answer)
        return answers

    def call_all(
        self, hook: Callable[Concatenate[Any, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """For an abort: call the hook on every callback, then raise the first error."""
        self._call_each(hook, args, kwargs, persevere=True)

    def call_method(self, owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one object's hook. It need not be a callback: a backend is not."""
        with _blaming(owner, name):
            return self._loop.settle(getattr(owner, name)(*args, **kwargs))

    def is_heard_by_users(self, hook: Callable[..., Any]) -> bool:
        return not all(isinstance(each, BuiltInCallback) for each in self._listeners[hook])

    @contextlib.contextmanager
    def around(self, hook: Callable[[Any], Any]) -> Iterator[None]:
        """Hold each callback's context manager. None can swallow an error, or replace it."""
        with contextlib.ExitStack() as stack:
            for callback in self._listeners[hook]:
                with _blaming(callback, hook.__name__):
                    held = self._loop.settle(getattr(callback, hook.__name__)())
                    enter, leave = _protocol(held)
                    self._loop.settle(enter())
                stack.push(functools.partial(self._leave, callback, hook.__name__, leave))
            yield

    def close(self) -> None:
        self._loop.close()

    def _call_each(
        self,
        hook: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        persevere: bool,
    ) -> None:
        first: BaseException | None = None
        caught = BaseException if persevere else Exception
        for callback in self._listeners[hook]:
            is_own = isinstance(callback, BuiltInCallback)
            if first is not None and not (persevere or is_own):
                continue
            try:
                self._loop.settle(getattr(callback, hook.__name__)(*args, **kwargs))
            except caught as error:
                _blame(error, callback, hook.__name__)
                first = error if first is None else attach(first, error)
                if hook is ControllerCallback.after_controller_state_update and not is_own:
                    # Its failure changes the state, which would only make it fail again.
                    others = [each for each in self._listeners[hook] if each is not callback]
                    self._listeners[hook] = others
        if first is not None:
            raise first

    def _leave(self, callback: object, name: str, leave: Callable[..., Any], *failure: Any) -> None:
        first = failure[1]
        try:
            self._loop.settle(leave(*failure))
        except Exception as error:
            if error is not first:
                _blame(error, callback, name)
                if first is None:
                    raise
                attach(first, error)


def _protocol(held: Any) -> tuple[Callable[[], Any], Callable[..., Any]]:
    if isinstance(held, contextlib.AbstractContextManager):
        return held.__enter__, held.__exit__
    if isinstance(held, contextlib.AbstractAsyncContextManager):
        return held.__aenter__, held.__aexit__
    raise TypeError(
        f"This hook must give a context manager, not {held!r}. "
        "Decorate it with contextlib.contextmanager."
    )


@contextlib.contextmanager
def _blaming(owner: object, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _blame(error, owner, name)
        raise


def _blame(error: BaseException, owner: object, name: str) -> None:
    # Train's own callbacks and backends are not users', and have no name that a user would know.
    if isinstance(owner, BuiltInCallback) or type(owner).__module__.startswith("sunglint."):
        return
    if isinstance(error, Exception) and blamed(error) is None:
        hook = f"{type(owner).__name__}.{name}"
        blame_caller(error, FaultKind.CALLBACK, hook)
        add_note(error, f"Raised by the callback {hook}.")
