"""Reaches a worker while its training loop has the main thread."""

from __future__ import annotations

import functools
from typing import Any

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.train import _relay
from sunglint.train._worker import TrainingLoop, TrainWorker

_BESIDE = "beside"
_THREADS = 6
"""Two wait for the rank's messages. The others are for looks, roll calls and a backend's calls."""

_ThreadedWorker: Any = remote(concurrency_groups={_BESIDE: _THREADS})(TrainWorker)
_PlainWorker: Any = remote(TrainWorker)
_Relay: Any = remote(num_cpus=0, max_concurrency=1_000_000)(_relay.Relay)

Worker = ActorHandle[TrainWorker]


class Intercom:
    """One for each worker group."""

    def __init__(self) -> None:
        self._methods: dict[tuple[int, str], Any] = {}
        self._relay: ActorHandle[_relay.Relay] | None = None
        self._loops: dict[int, ObjectRef[Any]] = {}

    def start_worker(self, **options: Any) -> Worker:
        engine, actor_class = session.engine(), _ThreadedWorker
        if not engine.capabilities.groups_leave_main_thread:
            actor_class = _PlainWorker
            if self._relay is None:
                # Beside the controller, so that it is not lost with a worker's node.
                here = NodeAffinitySchedulingStrategy(engine.identity().node_id, soft=True)
                self._relay = _Relay.options(scheduling_strategy=here).remote()
        worker: Worker = actor_class.options(**options).remote()
        return worker

    def train(self, worker: Worker, loop: ObjectRef[TrainingLoop]) -> ObjectRef[Any]:
        """Begin the loop. Until it ends, the worker answers only `call`."""
        ref: ObjectRef[Any]
        if self._relay is None:
            ref = worker.train.remote(loop)
        else:
            listen = functools.partial(_relay.listen, self._relay, id(worker), _THREADS)
            ref = self._loops[id(worker)] = worker.train.remote(loop, listen)
            self._relay.follow.remote(id(worker), [ref])
        return ref

    def call(self, worker: Worker, method: str, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call one of the worker's methods on a side thread.

        If the worker dies meanwhile, its loop fails, and this call either fails or gives None.
        """
        ref: ObjectRef[Any]
        if self._relay is None:
            if (call := self._methods.get((id(worker), method))) is None:
                call = getattr(worker, method).options(concurrency_group=_BESIDE)
                self._methods[id(worker), method] = call
            ref = call.remote(*args, **kwargs)
        elif objects.wait([self._loops[id(worker)]], timeout=0)[0]:
            ref = getattr(worker, method).remote(*args, **kwargs)
        else:
            ref = self._relay.call.remote(id(worker), _relay.request(method, args, kwargs))
        return ref

    def close(self) -> None:
        """The workers have been killed."""
        relay, self._relay = self._relay, None
        self._methods.clear()
        self._loops.clear()
        if relay is not None:
            kill(relay)
