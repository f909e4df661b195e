"""The `Engine` protocol over a connection to the node, as drivers and workers share it."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, cast

from sunglint.core import session
from sunglint.core.confinement import Layout, confine_call
from sunglint.core.engine import (
    ActorRef,
    Args,
    Capabilities,
    GroupInfo,
    Identity,
    Kwargs,
    NodeRequest,
    SessionInfo,
    Submit,
)
from sunglint.core.labels import ANY_NODE
from sunglint.core.refs import ObjectRef, Waitable
from sunglint.core.specs import ActorSpec, Code, GroupSpec, TaskSpec
from sunglint.engines.embedded import startup, wire
from sunglint.engines.embedded.client import calls, errors, waits
from sunglint.engines.embedded.client.codec import Codec
from sunglint.engines.embedded.client.connection import Condition
from sunglint.engines.embedded.client.endpoint import Endpoint
from sunglint.engines.embedded.client.refs import ActorHold, Ref, stale_actor, stale_ref
from sunglint.engines.embedded.client.table import Table

if TYPE_CHECKING:
    from sunglint.history.events import Event

_METHODS_CACHED = 1024


class EmbeddedEngine(Endpoint):
    """Thread-safe."""

    def __init__(self, channel: socket.socket) -> None:
        super().__init__(channel)
        self.table = Table(self)
        self.codec = Codec(self)
        self._methods: dict[TaskSpec, Ref] = {}
        self._bounds = ANY_NODE
        """Fixed for a worker's life, since it runs only the work of one environment."""
        self._last_item: wire.Yielded | None = None
        self._background: SimpleQueue[Callable[[], None] | None] | None = None
        self._resolver: threading.Thread | None = None
        self._handlers[wire.Ready] = self.table.on_ready
        self._handlers[wire.Yielded] = self._on_item
        self.connection.has_listeners = self.table.listeners.__len__

    def _begin(self, welcome: wire.Welcome) -> None:
        self.welcome = welcome
        self._ids = itertools.count((welcome.client << wire.COUNTER_BITS) + 1)
        self.new_id: Callable[[], int] = self._ids.__next__
        self.capabilities = Capabilities(
            objects_outlive_owner=True,
            shared_disk=True,
            can_grow=welcome.can_grow,
            reads_in_place=True,
            has_templates=startup.can_fork(),
        )
        self.session = SessionInfo(
            welcome.session_name, welcome.address, welcome.session_dir, welcome.metrics_url
        )
        self.table.start()

    @property
    def is_current(self) -> bool:
        return session.current is cast(object, self)

    def new_ids(self, count: int) -> int:
        """The first of `count` consecutive ids. One C call, so no other thread comes between."""
        return next(iter([*itertools.islice(self._ids, count)]))

    def send(self, message: wire.ToNode) -> None:
        """New holds must go first. Releases can wait, and are cheaper in batches."""
        if self.table.gained:
            self.flush(message)
        else:
            with self.connection.sending:
                self.connection.send([message])

    def flush(self, *messages: wire.ToNode) -> None:
        """Send all changes in what this process holds, and then the messages."""
        with self.connection.sending:
            counts = self.table.take_changes()
            if counts.held or counts.released or counts.errors_seen or counts.inherited:
                self.connection.send([counts, *messages])
                self.table.sent(counts)
            else:
                self.connection.send([*messages])

    def _send_request(self, request: wire.ToNode) -> None:
        # The answer may depend on what has been released: a free segment, a free name.
        self.flush(request)

    # What a worker does differently.

    def current_task_id(self) -> int:
        return 0

    def block_until(self, condition: Condition, timeout: float | None) -> bool:
        """Wait for other work. Return False on a timeout."""
        if self.connection.wait(condition, timeout):
            return True
        if self.connection.ended:
            self.raise_ended()
        return False

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        yield

    def identity(self) -> Identity:
        welcome = self.welcome
        assert welcome.context is not None
        ids = map(wire.hex_id, (welcome.job, welcome.node, welcome.client))
        job_id, node_id, worker_id = ids
        context = welcome.context
        return Identity(job_id, node_id, worker_id, context.namespace, context.environment)

    def current_actor(self) -> tuple[ActorRef, bytes] | None:
        return None

    def exit_actor(self) -> NoReturn:
        raise TypeError("exit_actor() works only inside an actor.")

    # Objects.

    def put(self, value: Any) -> Ref:
        if self.connection.ended:
            self.raise_ended()
        keep: list[Ref] = []
        return self.put_packed(self.codec.pack(value, keep))

    def put_packed(self, value: wire.Data) -> Ref:
        ref = self.table.adopt(self.new_id(), 0)
        ref._cell.value = value
        self.send(wire.Put(ref._cell.id, value))
        return ref

    def get(self, refs: Sequence[ObjectRef[Any]], timeout: float | None) -> list[Any]:
        return waits.get(self, refs, timeout)  # type: ignore[arg-type]

    def wait(self, refs: list[Waitable], count: int, timeout: float | None) -> list[int]:
        return waits.wait(self, refs, count, timeout)

    def watch(self, refs: Sequence[Any]) -> bool:
        """Ask for the values that the node does not know that we want. Return if there are any."""
        unwatched = self.table.unwatched
        ids = [ref._cell.id for ref in refs if type(ref) is Ref and ref._cell.id in unwatched]
        if ids:
            self.send(wire.Watch(ids))
            unwatched.difference_update(ids)
        return bool(ids)

    def load(self, ref: Ref) -> Any:
        """The value of a ref that is ready, or its error raised."""
        value = ref._cell.value
        if type(value) is bytes:
            return pickle.loads(value)
        if type(value) is wire.Packed:
            return self.codec.unpack(value, ref._cell.id)
        assert isinstance(value, wire.Error)
        self.table.errors_seen.append(ref._cell.id)
        raise errors.to_raise(value)

    def _on_item(self, item: wire.Yielded) -> None:
        if item is not self._last_item:
            ref = self.table.adopt(item.id, item.task)
            ref._cell.value = item.value
            items = self.table.streams.get(item.task + 1, deque())
            self._last_item = item
            items.append(ref)
        self.table.arrivals += 1
        if self.table.listeners:
            self.table.notify(item.task + 1)

    # Tasks and actors.

    def define(self, spec: TaskSpec, code_id: int = 0, code_key: bytes = b"") -> Ref:
        definition = self.table.adopt(self.new_id(), 0)
        message = wire.Define(definition._cell.id, spec, code_id, code_key)
        wire.check(message)
        self.send(message)
        return definition

    def prepare_task(self, code: Code, spec: TaskSpec) -> Submit:
        return calls.submitter(self, self._define_placed(code, spec), spec)

    def _define_placed(self, code: Code, spec: TaskSpec) -> Ref:
        confined = confine_call(spec, self._bounds, Layout(self.nodes, self.groups))
        return calls.define(self, code, confined)

    def cancel(self, ref: Any, force: bool, recursive: bool) -> None:
        if getattr(ref, "_engine", None) is not self:
            raise stale_ref()
        if force:
            self.ask(wire.ForceCancel(0, ref._task, recursive), type(None))
        else:
            self.send(wire.Cancel(ref._task, recursive))

    def create_actor(
        self, code: Code, constructor: TaskSpec, spec: ActorSpec, args: Args, kwargs: Kwargs
    ) -> ActorRef:
        if self.connection.ended:
            self.raise_ended()
        definition = self._define_placed(code, constructor)
        keep: list[Ref] = []
        data, dependencies = calls.pack_arguments(self, constructor, args, kwargs, keep)
        actor_id = self.new_id()
        ref = self.table.adopt(actor_id, actor_id)
        submit = wire.Submit(
            actor_id, definition._cell.id, data, dependencies, self.current_task_id()
        )
        request = wire.CreateActor(0, submit, spec)
        if spec.name is None:
            wire.check(request)
            self.send(request)
        elif (existing := self.ask(request, int)) != actor_id:
            return ActorHold(self, existing, None, spec.max_pending_calls)
        return ActorHold(self, actor_id, ref, spec.max_pending_calls)

    def prepare_method(self, actor: ActorRef, spec: TaskSpec) -> Submit:
        hold = self._own(actor)
        if (definition := self._methods.get(spec)) is None:
            if len(self._methods) >= _METHODS_CACHED:
                self._methods.clear()
            definition = self._methods[spec] = self.define(spec)
        return calls.submitter(self, definition, spec, hold)

    def find_actor(self, name: str, namespace: str | None) -> tuple[ActorRef, bytes] | None:
        for actor_id, spec in self.ask(
            wire.FindActor(0, name, namespace), list[tuple[int, ActorSpec]]
        ):
            return ActorHold(self, actor_id, None, spec.max_pending_calls), spec.interface
        return None

    def named_actors(self) -> list[tuple[str, str]]:
        return self.ask(wire.ListActorNames(0), list[tuple[str, str]])

    def kill_actor(self, actor: ActorRef, no_restart: bool) -> None:
        self.send(wire.Kill(self._own(actor).id, no_restart))

    def _own(self, actor: ActorRef) -> ActorHold:
        if not isinstance(actor, ActorHold) or actor.engine.session.name != self.session.name:
            raise stale_actor()
        return actor

    # Placement groups and nodes.

    def create_group(self, spec: GroupSpec) -> str:
        group_id = self.new_id()
        self.ask(wire.CreateGroup(0, group_id, spec), type(None))
        return wire.hex_id(group_id)

    def group_ready(self, group_id: str, value: Any) -> Ref:
        ref = self.table.adopt(self.new_id(), 0)
        self.send(wire.AwaitGroup(ref._cell.id, int(group_id, 16), pickle.dumps(value)))
        return ref

    def remove_group(self, group_id: str) -> None:
        self.ask(wire.RemoveGroup(0, int(group_id, 16)), type(None))

    def groups(self, group_id: str | None = None) -> list[GroupInfo]:
        request = wire.ListGroups(0, None if group_id is None else int(group_id, 16))
        return self.ask(request, list[GroupInfo])

    def find_group(self, name: str) -> GroupInfo | None:
        return next(iter(self.ask(wire.ListGroups(0, name=name), list[GroupInfo])), None)

    def nodes_changed(self) -> Ref:
        ref = self.table.adopt(self.new_id(), 0)
        self.send(wire.AwaitNodes(ref._cell.id))
        return ref

    def request_nodes(self, requester: str, requests: Sequence[NodeRequest]) -> None:
        """One machine has no autoscaler."""

    def lifeline(self) -> Ref:
        ref = self.table.adopt(self.new_id(), 0)
        self.send(wire.AwaitOwnEnd(ref._cell.id))
        return ref

    def record(self, events: Sequence[Event]) -> None:
        from sunglint.history.wire import encode

        self.send(wire.Record(encode(list(events))))

    # Futures.

    def run_in_background(self, work: Callable[[], None]) -> None:
        """Called with the table's listening lock held."""
        if self._background is None:
            queue = self._background = SimpleQueue()

            def serve() -> None:
                while (job := queue.get()) is not None:
                    job()
                    del job

            self._resolver = threading.Thread(target=serve, name="sunglint-futures", daemon=True)
            self._resolver.start()
        self._background.put(work)

    def _await_futures(self) -> None:
        resolver = self._resolver
        if resolver and resolver.is_alive() and resolver is not threading.current_thread():
            resolver.join(2)

    def _on_end(self) -> None:
        for object_id in list(self.table.listeners):
            self.table.notify(object_id)
        if self._background is not None:
            self._background.put(None)
            self._background = None
