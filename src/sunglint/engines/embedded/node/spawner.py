"""Has fork servers start workers, and learns from them how each worker ended."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sunglint.core.environment import expand_variables
from sunglint.engines.embedded import fork_server, startup, wire
from sunglint.engines.embedded.node import machine
from sunglint.engines.embedded.node.poller import Peer, Poller
from sunglint.engines.embedded.scheduler import signals

_MOST_UNANSWERED = 8
_TEMPLATES_KEPT = 6
# The interpreter or the loader reads these when a process starts, and never again.
_READ_AT_EXEC = ("PYTHON", "LD_", "DYLD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ")

_FRAMING: wire.Framing[fork_server.Report] = wire.Framing(fork_server.Report)


class Order(NamedTuple):
    worker_id: int | None
    """None for a template."""
    start: startup.WorkerStart | startup.ServerStart
    descriptors: list[int]


class Server:
    def __init__(self, peer: Peer[fork_server.Report], start: startup.ServerStart) -> None:
        self.peer = peer
        self.key = start.preload, start.setting
        self.serving = False
        self.unsent: deque[Order] = deque()
        self.unanswered: deque[int | None] = deque()
        self.workers: dict[int, int] = {}
        """Worker ids by pid."""


class Spawner:
    def __init__(
        self,
        poller: Poller,
        first: tuple[socket.socket, int],
        leftovers: tuple[str, ...],
        on_spawned: Callable[[int, int], None],
        on_ended: Callable[[int, str, bool], None],
    ) -> None:
        self._poller = poller
        self._leftovers = leftovers
        self._on_spawned = on_spawned
        self._on_ended = on_ended
        self._servers: dict[object, Server] = {}
        """By modules and setting; the least recently used first."""
        self._refused: set[object] = set()
        self._pids: dict[int, int | None] = {}
        self._doomed: set[int] = set()
        self._oom_kills = machine.out_of_memory_kills()
        self._own_children = [first[1]]
        self._base: Server | None = self._adopt(first[0], startup.ServerStart(leftovers))

    def spawn(self, command: signals.Spawn, welcome: wire.Welcome, descriptors: list[int]) -> None:
        """Takes over the descriptors."""
        launch = command.launch
        setting = _setting(command)
        needs_exec = not startup.can_fork() or any(
            name.startswith(_READ_AT_EXEC) for name, _ in launch.environment.env_vars
        )
        server = self._base_server()
        if launch.environment.preload and not needs_exec:
            server = self._template(launch.environment.preload, setting) or server
        if launch.gpu_ids:
            gpus = ("CUDA_VISIBLE_DEVICES", ",".join(launch.gpu_ids))
            setting = startup.Setting((*setting.variables, gpus), setting.cwd, setting.sys_path)
        start = startup.WorkerStart(
            welcome, setting, launch.environment, launch.gpu_ids, needs_exec
        )
        self._pids[command.worker_id] = None
        self._order(server, Order(command.worker_id, start, descriptors))

    def kill(self, worker_id: int) -> None:
        if worker_id not in self._pids:
            return
        self._doomed.add(worker_id)
        if pid := self._pids[worker_id]:
            fork_server.kill_group(pid)
            return
        for server in self._servers.values():
            for order in server.unsent:
                if order.worker_id == worker_id:
                    server.unsent.remove(order)
                    _close_all(order.descriptors)
                    self._ended(worker_id, "was never started")
                    return

    def close(self) -> None:
        """Kill every worker, and wait for the fork servers to end."""
        for pid in filter(None, self._pids.values()):
            fork_server.kill_group(pid)
        for server in self._servers.values():
            server.peer.close()
        for pid in self._own_children:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
                os.waitpid(pid, 0)

    def _base_server(self) -> Server:
        if self._base is None:
            start = startup.ServerStart(self._leftovers)
            ours, theirs = socket.socketpair()
            with theirs:
                self._own_children.append(startup.disown(startup.execute(start, [theirs.fileno()])))
            self._base = self._adopt(ours, start)
        return self._base

    def _template(self, preload: tuple[str, ...], setting: startup.Setting) -> Server | None:
        key = preload, setting
        if key in self._refused:
            return None
        if server := self._servers.pop(key, None):
            self._servers[key] = server
            return server
        unused = [
            server
            for server in self._servers.values()
            if server is not self._base
            and not (server.workers or server.unsent or server.unanswered)
        ]
        for server in unused[: max(0, len(self._servers) - _TEMPLATES_KEPT)]:
            del self._servers[server.key]
            server.peer.close()
        start = startup.ServerStart(preload=preload, setting=setting)
        ours, theirs = socket.socketpair()
        self._order(self._base_server(), Order(None, start, [theirs.detach()]))
        return self._adopt(ours, start)

    def _adopt(self, channel: socket.socket, start: startup.ServerStart) -> Server:
        server = Server(Peer(channel, _FRAMING, self._poller), start)
        self._servers[server.key] = server
        self._poller.add(channel.fileno(), lambda: self._read(server))
        return server

    def _order(self, server: Server, order: Order) -> None:
        server.unsent.append(order)
        self._send(server)

    def _send(self, server: Server) -> None:
        # With few requests under way, this send finds room, and a worker can still be called off.
        while server.serving and server.unsent and len(server.unanswered) < _MOST_UNANSWERED:
            order = server.unsent.popleft()
            server.unanswered.append(order.worker_id)
            with contextlib.suppress(OSError):  # `_read` will see that the server has gone.
                fork_server.request(server.peer.channel, order.start, order.descriptors)
            _close_all(order.descriptors)

    def _read(self, server: Server) -> None:
        for report in server.peer.receive():
            if isinstance(report, fork_server.Serving):
                server.serving = report.refusal is None
            elif isinstance(report, fork_server.Began):
                self._began(server, report)
            elif (worker_id := server.workers.pop(report.pid, None)) is not None:
                self._exited(worker_id, report.exit_code)
        if server.peer.at_end:
            self._lose(server)
        else:
            self._send(server)

    def _began(self, server: Server, report: fork_server.Began) -> None:
        worker_id = server.unanswered.popleft()
        if worker_id is None:
            return
        if report.pid is None:
            self._ended(worker_id, f"could not be started: {report.error}")
            return
        server.workers[report.pid], self._pids[worker_id] = worker_id, report.pid
        self._on_spawned(worker_id, report.pid)
        if worker_id in self._doomed:
            fork_server.kill_group(report.pid)

    def _exited(self, worker_id: int, exit_code: int) -> None:
        how = f"exited with status {exit_code}"
        out_of_memory = False
        if exit_code < 0:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
        if exit_code == -signal.SIGKILL and worker_id not in self._doomed:
            out_of_memory = machine.out_of_memory_kills() > self._oom_kills
            if out_of_memory:
                self._oom_kills += 1
                how += " because memory ran out"
        self._ended(worker_id, how, out_of_memory)

    def _ended(self, worker_id: int, how: str, out_of_memory: bool = False) -> None:
        del self._pids[worker_id]
        self._doomed.discard(worker_id)
        self._on_ended(worker_id, how, out_of_memory)

    def _lose(self, server: Server) -> None:
        """Nobody else could report its workers' ends, so they go with it."""
        del self._servers[server.key]
        server.peer.close()
        is_base = server is self._base
        if is_base:
            self._base = None
        elif not server.serving:
            self._refused.add(server.key)
        for pid in server.workers:
            fork_server.kill_group(pid)
        for worker_id in filter(None, (*server.workers.values(), *server.unanswered)):
            self._ended(worker_id, "was lost with its fork server")
        for order in server.unsent:
            if is_base and not server.serving:
                _close_all(order.descriptors)
                if order.worker_id is not None:
                    self._ended(order.worker_id, "could not be started: its fork server failed")
            else:
                self._order(self._base_server(), order)


def _setting(command: signals.Spawn) -> startup.Setting:
    environment, context = command.launch.environment, command.context
    variables = expand_variables(environment.env_vars, os.environ)
    for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        if name not in os.environ:
            variables.setdefault(name, str(environment.threads or command.launch.threads))
    # A wheel or an archive goes on the path itself; a package or a module, by its folder.
    first = [
        path if path.endswith((".whl", ".zip")) else os.path.dirname(path)
        for path in environment.py_modules
    ]
    if environment.working_dir is not None:
        first.insert(0, environment.working_dir)
    first += filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    return startup.Setting(
        tuple(variables.items()),
        os.fsencode(environment.working_dir) if environment.working_dir else context.cwd,
        (*map(os.fsencode, first), *context.sys_path),
    )


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
