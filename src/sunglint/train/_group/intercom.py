"""Reaches a worker while its training loop has the main thread."""

from __future__ import annotations

import functools
from typing import Any

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.train._group.relay import Relay, listen, request
from sunglint.train._worker.actor import TrainingLoop, TrainWorker

_BESIDE = "beside"
_THREADS = 6
"""Two wait for the rank's messages. The others are for looks, roll calls and a backend's calls."""

_ThreadedWorker: Any = remote(concurrency_groups={_BESIDE: _THREADS})(TrainWorker)
_PlainWorker: Any = remote(TrainWorker)
_Relay: Any = remote(num_cpus=0, max_concurrency=1_000_000)(Relay)

Worker = ActorHandle[TrainWorker]


class Intercom:
    """One for each worker group. This one uses a concurrency group."""

    def __init__(self) -> None:
        self._methods: dict[tuple[Worker, str], Any] = {}

    def start_worker(self, **options: Any) -> Worker:
        worker: Worker = _ThreadedWorker.options(**options).remote()
        return worker

    def train(self, worker: Worker, loop: ObjectRef[TrainingLoop]) -> ObjectRef[Any]:
        """Begin the loop. Until it ends, the worker answers only `call`."""
        ref: ObjectRef[Any] = worker.train.remote(loop)
        return ref

    def call(self, worker: Worker, method: str, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        """Call one of the worker's methods, whatever its main thread is doing."""
        if (call := self._methods.get((worker, method))) is None:
            call = getattr(worker, method).options(concurrency_group=_BESIDE)
            self._methods[worker, method] = call
        ref: ObjectRef[Any] = call.remote(*args, **kwargs)
        return ref

    def close(self) -> None:
        """The workers have been killed."""
        self._methods.clear()


class RelayedIntercom(Intercom):
    """For an engine on which a concurrency group would cost the loop the main thread.

    A call to a worker that dies may give None. Its loop, or a ping, has the death.
    """

    def __init__(self) -> None:
        self._relay: ActorHandle[Relay] | None = None
        self._addresses: dict[Worker, int] = {}
        self._loops: dict[Worker, ObjectRef[Any]] = {}

    def start_worker(self, **options: Any) -> Worker:
        if self._relay is None:
            # Beside the controller, so that it is not lost with a worker's node.
            here = NodeAffinitySchedulingStrategy(session.engine().identity().node_id, soft=True)
            self._relay = _Relay.options(scheduling_strategy=here).remote()
        address = len(self._addresses)
        serve = functools.partial(listen, self._relay, address, _THREADS)
        worker: Worker = _PlainWorker.options(**options).remote(listen=serve)
        self._addresses[worker] = address
        return worker

    def train(self, worker: Worker, loop: ObjectRef[TrainingLoop]) -> ObjectRef[Any]:
        ref = self._loops[worker] = super().train(worker, loop)
        self._follow(worker, ref)
        return ref

    def call(self, worker: Worker, method: str, /, *args: Any, **kwargs: Any) -> ObjectRef[Any]:
        assert self._relay is not None
        loop = self._loops.get(worker)
        # Only a direct call tells of a death by itself.
        is_direct = method == "ping" if loop is None else objects.wait([loop], timeout=0)[0]
        if loop is None and not is_direct:
            self._follow(worker, worker.ping.remote())
        ref: ObjectRef[Any] = (
            getattr(worker, method).remote(*args, **kwargs)
            if is_direct
            else self._relay.call.remote(self._addresses[worker], request(method, args, kwargs))
        )
        return ref

    def close(self) -> None:
        relay, self._relay = self._relay, None
        self._addresses.clear()
        self._loops.clear()
        if relay is not None:
            kill(relay)

    def _follow(self, worker: Worker, call: ObjectRef[Any]) -> None:
        assert self._relay is not None
        self._relay.follow.remote(self._addresses[worker], [call])


def open_intercom() -> Intercom:
    has_both = session.engine().capabilities.groups_leave_main_thread
    return Intercom() if has_both else RelayedIntercom()
