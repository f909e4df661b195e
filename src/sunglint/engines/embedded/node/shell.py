"""The node's loop: feeds the scheduler what happens, and does what it decides."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import sys
import time
from typing import Any

from msgspec import DecodeError

from sunglint._version import __version__
from sunglint.engines.embedded import fork_server, registry, startup, wire
from sunglint.engines.embedded.node import folders as session_folders
from sunglint.engines.embedded.node import machine
from sunglint.engines.embedded.node.inventory import Inventory
from sunglint.engines.embedded.node.poller import Peer, Poller
from sunglint.engines.embedded.node.recorder import Recorder
from sunglint.engines.embedded.node.spawner import Spawner
from sunglint.engines.embedded.node.worker_link import FRAMING, WorkerLink
from sunglint.engines.embedded.scheduler import Scheduler, signals
from sunglint.engines.embedded.scheduler.state import State

_HOUR_S = 3600.0
_SPAWN_PAUSE_S = 0.2
_STOP_GRACE_S = 5.0
_SILENT_WORKER_S = 10.0
_MOST_UNSHOWN_BYTES = 64 << 20


class Shell:
    def __init__(
        self,
        start: startup.NodeStart,
        folders: session_folders.Folders,
        leftovers: tuple[str, ...],
        server: tuple[socket.socket, int],
        writer: tuple[socket.socket, int],
    ) -> None:
        self._start = start
        self._folders = folders
        self._leftovers = leftovers
        self._inventory = Inventory(start.head)
        budget = self._inventory.store_budget
        state = State(os.uname().nodename, folders.memory, folders.session, budget, start.can_grow)
        self._state = state
        self._scheduler = Scheduler(state)
        state.now, state.wall = time.monotonic(), time.time()
        self._head_id = state.new_number()
        self._scheduler.add_node(self._inventory.describe(self._head_id, start.head))

        self._poller = Poller(may_spin=machine.cpus() > 1)
        self._recorder = Recorder(state, self._poller, writer, folders.name, start.metrics_port)
        self._spawner = Spawner(self._poller, server, leftovers, self._spawned, self._ended)
        self._peers: dict[int, Peer[wire.ToNode]] = {}
        self._workers: dict[int, WorkerLink] = {}
        self._owner: Peer[wire.ToNode] | None = None
        self._flooded: set[int] = set()
        self._stop_reason: str | None = None
        self._stop_deadline = 0.0
        self._has_failed_to_spawn = False

        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(folders.socket_path)
        self._listener.listen()
        self._listener.setblocking(False)
        self._poller.add(self._listener.fileno(), self._accept)
        self._address = registry.SCHEME + folders.socket_path
        listing = registry.Listing(folders.name, self._address, start.persistent, state.wall)
        registry.add(start.registry, listing)

    def run(self, owner: socket.socket) -> None:
        self._prepare_process()
        first = self._admit(owner)
        self._owner = None if self._start.persistent else first
        state, poller, scheduler = self._state, self._poller, self._scheduler
        state.after(1.0, lambda state: session_folders.sweep(self._folders))
        while self._stop_reason is None or (state.workers and state.now < self._stop_deadline):
            left = state.next_timer - time.monotonic()
            ready = poller.wait(0 if left < 0 else left if left < _HOUR_S else _HOUR_S)
            state.now, state.wall = time.monotonic(), time.time()
            poller.serve(ready)
            scheduler.decide()
            while state.commands:
                self._execute_commands()
                scheduler.decide()
            self._deliver()
        self._close(self._stop_reason)

    def abandon(self, reason: str) -> None:
        """After an error in the node itself: tell the clients why, and leave nothing running."""
        for peer in self._peers.values():
            peer.send([wire.Closing(reason)])
        self._spawner.close()

    def _prepare_process(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (65536, hard, 10240):  # The last is what macOS allows.
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                break
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, frame: None)

        def on_signal() -> None:
            self._stop(f"its node process got {signal.Signals(os.read(reader, 64)[0]).name}")

        self._poller.add(reader, on_signal)

    # Clients.

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            self._admit(self._listener.accept()[0])

    def _admit(self, channel: socket.socket) -> Peer[wire.ToNode]:
        channel.setblocking(False)
        peer = Peer(channel, FRAMING, self._poller)
        client_id = 0

        def read() -> None:
            nonlocal client_id
            messages = peer.receive()
            if messages and not client_id:
                client_id = self._join(peer, messages.pop(0))
            self._scheduler.feed(client_id, messages)
            if peer.at_end:
                self._leave(client_id, peer, "Its driver was killed or crashed.")
                self._peers.pop(client_id, None)
                peer.close()

        self._poller.add(peer.descriptor, read)
        return peer

    def _join(self, peer: Peer[wire.ToNode], join: wire.ToNode) -> int:
        ours = wire.version_line(__version__, sys.version_info[:2])
        if not isinstance(join, wire.Join) or self._stop_reason is not None:
            peer.at_end = True
            return 0
        if join.version != ours and join.job is not None:
            text = f"The session runs {ours}, and this program {join.version}. They must match."
            peer.send([wire.Reply(0, failure=wire.Failure("RaySystemError", text))])
            return 0
        client_id = self._scheduler.join(signals.Joined(join.pid, join.job))
        self._peers[client_id] = peer
        peer.send([self._welcome(client_id, client_id, self._head_id, join.job)])
        return client_id

    def _welcome(
        self, client_id: int, job_id: int, node_id: int, context: wire.JobContext | None
    ) -> wire.Welcome:
        return wire.Welcome(
            client_id,
            job_id,
            node_id,
            self._folders.name,
            self._folders.session,
            self._address,
            self._recorder.metrics_url,
            self._start.can_grow,
            context,
        )

    def _leave(self, client_id: int, peer: Peer[wire.ToNode], error: str | None) -> None:
        for link in self._workers.values():
            for output in link.outputs:
                output.read()
                output.flush()
        self._scheduler.feed(client_id, [signals.Left(error)])
        if peer is self._owner:
            self._stop("the program that started it has ended")

    def _show(self, job_id: int, output: wire.Output) -> None:
        peer = self._peers.get(job_id)
        if peer is None or not self._state.jobs[job_id].context.log_to_driver:
            return
        if peer.backlog < _MOST_UNSHOWN_BYTES:
            self._state.outbox[job_id].append(output)
        elif job_id not in self._flooded:
            self._flooded.add(job_id)
            text = "Workers print faster than this program shows. See `sunglint logs` for the rest."
            self._state.outbox[job_id].append(wire.Notice(text))

    # Workers.

    def _spawn(self, command: signals.Spawn) -> None:
        worker_id, launch = command.worker_id, command.launch
        try:
            link = WorkerLink(self._state, self._poller, self._state.workers[worker_id], self._show)
        except OSError as error:
            # After a pause: with unlimited retries, the answer is another Spawn at once.
            exited = signals.Exited(f"could not be started: {error}")
            self._state.after(_SPAWN_PAUSE_S, lambda _: self._scheduler.feed(worker_id, [exited]))
            if not self._has_failed_to_spawn:
                self._has_failed_to_spawn = True
                self._recorder.warn(f"A worker could not be started: {error}. See `ulimit -n`.")
            return
        self._workers[worker_id] = link
        self._peers[worker_id] = peer = link.peer
        feed = self._scheduler.feed

        def read() -> None:
            messages = peer.receive()
            if len(messages) > 1:  # The later ones, and their output, may be newer than the poll.
                for output in link.outputs:
                    output.read()
            feed(worker_id, messages)
            if peer.at_end:
                self._state.after(_SILENT_WORKER_S, lambda state: self._spawner.kill(worker_id))

        self._poller.add(peer.descriptor, read)
        welcome = self._welcome(worker_id, launch.job_id, launch.node_id, command.context)
        self._spawner.spawn(command, welcome, link.their_descriptors)

    def _spawned(self, worker_id: int, pid: int) -> None:
        self._scheduler.feed(worker_id, [signals.Spawned(pid)])

    def _ended(self, worker_id: int, how: str, out_of_memory: bool) -> None:
        link = self._workers.pop(worker_id)
        del self._peers[worker_id]
        for output in link.outputs:
            output.read()
        while messages := link.peer.receive():
            self._scheduler.feed(worker_id, messages)
        unstarted = link.recall()
        link.close()
        self._scheduler.feed(worker_id, [signals.Exited(how, unstarted, out_of_memory)])

    # The scheduler's outputs.

    def _execute_commands(self) -> None:
        commands, self._state.commands = self._state.commands, []
        for command in commands:
            if isinstance(command, signals.Spawn):
                self._spawn(command)
        self._deliver()
        for command in commands:
            self._execute(command)

    def _deliver(self) -> None:
        state = self._state
        if state.tickets:
            for worker_id, tickets in state.tickets.items():
                if link := self._workers.get(worker_id):
                    link.issue(tickets)
            state.tickets.clear()
        for client_id, messages in state.outbox.items():
            if peer := self._peers.get(client_id):
                peer.send(messages)  # type: ignore[arg-type]
        state.outbox.clear()

    def _execute(self, command: signals.Command) -> None:
        match command:
            case signals.Recall(worker_id) if worker_id in self._workers:
                recalled = signals.Recalled(self._workers[worker_id].recall())
                self._scheduler.feed(worker_id, [recalled])
            case signals.KillWorker(worker_id):
                self._spawner.kill(worker_id)
            case signals.DeleteFile(path):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            case signals.WriteHistory():
                self._recorder.write()
            case signals.Serve(client_id, message):
                self._serve(client_id, message)

    def _serve(self, client_id: int, message: Any) -> None:
        def reply(answer: Any = None, failure: wire.Failure | None = None) -> None:
            self._state.outbox[client_id].append(wire.Reply(message.number, answer, failure))

        match message:
            case wire.Record(events):
                try:
                    self._recorder.add(events)
                except DecodeError as error:
                    self._recorder.warn(f"The history could not take an event: {error}")
            case wire.SyncHistory():
                self._scheduler.update_history()
                self._recorder.sync(reply)
            case wire.CountEvents():
                reply(self._recorder.history.counters)
            case wire.AddNode(_, spec):
                try:
                    node = self._inventory.describe(self._state.new_number(), spec)
                except ValueError as error:
                    reply(failure=wire.Failure("ValueError", str(error)))
                else:
                    self._scheduler.add_node(node)
                    reply(node.node_id)
            case wire.Leave(_, error, stop) if client_id in self._peers:
                self._leave(client_id, self._peers[client_id], error)
                if stop:
                    self._stop("it was stopped")
                # While the session stops, the end of the connection is the answer.
                if self._stop_reason is None:
                    reply()

    # The end.

    def _stop(self, reason: str) -> None:
        if self._stop_reason is None:
            self._stop_reason = f"The session has ended: {reason}."
            self._stop_deadline = self._state.now + _STOP_GRACE_S
            self._state.after(_STOP_GRACE_S, lambda state: None)
            self._scheduler.end_all(f"the session ended, because {reason}")

    def _close(self, reason: str) -> None:
        self._listener.close()
        self._scheduler.update_history()
        warnings = self._recorder.close()
        self._spawner.close()
        fork_server.remove_all(self._leftovers)
        self._deliver()
        for peer in self._peers.values():
            peer.send([*map(wire.Notice, warnings), wire.Closing(reason)])
            peer.finish(_STOP_GRACE_S)
