"""Reaches a worker while its training loop has the main thread."""

from __future__ import annotations

from typing import Any

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef
from sunglint.train._worker import TrainingLoop, TrainWorker

_BESIDE = "beside"
_Worker: Any = remote(concurrency_groups={_BESIDE: 6})(TrainWorker)


class Intercom:
    """One for each worker group."""

    def __init__(self) -> None:
        self._methods: dict[tuple[int, str], Any] = {}

    def start_worker(self, **options: Any) -> ActorHandle[TrainWorker]:
        worker: ActorHandle[TrainWorker] = _Worker.options(**options).remote()
        return worker

    def train(
        self, worker: ActorHandle[TrainWorker], loop: ObjectRef[TrainingLoop]
    ) -> ObjectRef[Any]:
        """Begin the loop. Until it ends, the worker answers only `call`."""
        ref: ObjectRef[Any] = worker.train.remote(loop)
        return ref

    def call(
        self, worker: ActorHandle[TrainWorker], method: str, /, *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        """Call one of the worker's methods on a side thread."""
        if (call := self._methods.get((id(worker), method))) is None:
            call = getattr(worker, method).options(concurrency_group=_BESIDE)
            self._methods[id(worker), method] = call
        ref: ObjectRef[Any] = call.remote(*args, **kwargs)
        return ref

    def close(self) -> None:
        """The workers have been killed."""
        self._methods.clear()
