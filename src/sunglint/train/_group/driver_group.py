"""The group of `num_workers=0`: one worker, which is an object in the process that called `fit()`.

The loop gets the calling thread, as a debugger expects, so the supervisor moves to another.
Futures stand in for refs, and nothing is pickled.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from sunglint.core import device, objects
from sunglint.core.refs import ObjectRef
from sunglint.core.remote_errors import task_error
from sunglint.train._errors import bad_setting, worker_group_error
from sunglint.train._group.actor_group import ActorGroup
from sunglint.train._scaling.policy import GroupShape
from sunglint.train._worker.actor import TrainingLoop, TrainWorker, WorkerSetup
from sunglint.train._worker.context import TrainContext, has_run

T = TypeVar("T")


class _Threads:
    """Stands in for the Intercom."""

    def __init__(self) -> None:
        self.pool = futures.ThreadPoolExecutor(8, thread_name_prefix="sunglint-train")

    def call(self, worker: TrainWorker, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self.pool.submit(_as_a_task, getattr(worker, method), *args, **kwargs)


class DriverGroup(ActorGroup):
    in_driver = True
    workers: list[Any]
    loops: list[Any]
    intercom: Any
    _loop: TrainingLoop

    def __init__(self, use_gpu: bool) -> None:
        super().__init__(GroupShape({}, [{}], "PACK"))
        self.intercom = _Threads()
        self._use_gpu = use_gpu
        self._undo = contextlib.ExitStack()

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        return objects.put(self.execute_single(rank, fn, *args, **kwargs))

    def execute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return [self.execute_single(0, fn, *args, **kwargs)]

    def execute_single(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_rank(rank)
        try:
            return _as_a_task(fn, *args, **kwargs)
        except Exception as error:
            raise worker_group_error({0: error}) from None

    @property
    def actor_ids(self) -> list[str | None]:
        return [None]

    def wait(self, refs: list[Any], count: int = 1, timeout: float | None = None) -> list[Any]:
        calls = [ref for ref in refs if isinstance(ref, Future)]
        if len(calls) == len(refs):
            when = futures.FIRST_COMPLETED if count == 1 else futures.ALL_COMPLETED
            futures.wait(calls, timeout, when)
        # The others come from execute_single_async, which returns when the work is done.
        return [ref for ref in refs if not isinstance(ref, Future) or ref.done()][:count]

    def get(self, ref: Any) -> Any:
        return ref.result() if isinstance(ref, Future) else objects.get(ref)

    def start(self, options: Mapping[str, Any]) -> None:
        if options.get("runtime_env"):
            raise _refusal("worker_runtime_env cannot apply")
        if has_run():
            raise _refusal("A second training loop cannot run")
        worker = TrainWorker(in_driver=True)
        self.workers, self.locations = [worker], [worker.locate()]
        self.at_stop(worker.leave)
        self.at_stop(functools.partial(device.assign, device.current()))
        device.assign("cuda:0" if self._use_gpu else "cpu")

    def join(self, run_name: str, setup: WorkerSetup) -> None:
        self.execute(self.workers[0].join, TrainContext(run_name, 1, 0, 1, 0, 0), setup)

    def begin_training(self, loop: Any) -> None:
        self._loop, self.loops = loop, [Future()]

    def supervise(self, serve: Callable[[], T]) -> T:
        [worker], [outcome] = self.workers, self.loops

        def serve_or_end_the_loop() -> T:
            try:
                return serve()
            except BaseException:
                if not outcome.done():
                    worker.leave()
                raise

        served: Future[T] = self.intercom.pool.submit(serve_or_end_the_loop)
        try:
            outcome.set_result(_as_a_task(worker.train, self._loop))
        except Exception as error:
            outcome.set_exception(error)
        except BaseException:
            outcome.set_exception(RuntimeError("The training loop was interrupted."))
            futures.wait([served])
            raise
        return served.result()

    def failure(self, rank: int, error: Exception) -> Exception:
        return worker_group_error({rank: error})

    def at_stop(self, undo: Callable[[], object]) -> None:
        """This process outlives the group, so what was done to it must be undone."""
        self._undo.callback(undo)

    def stop(self) -> None:
        self.workers = []
        try:
            self._undo.close()
        finally:
            self.intercom.pool.shutdown(wait=False, cancel_futures=True)

    def _call_all(self, method: str) -> list[Any]:
        return [self.intercom.call(worker, method) for worker in self.workers]


def _refusal(what: str) -> ValueError:
    text = f"{what} with num_workers=0, where the loop runs in this process. Use num_workers=1."
    return bad_setting(text)


def _as_a_task(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the function, and wrap its error as a worker's would be."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        raise task_error("train", error.with_traceback(frames)) from None
