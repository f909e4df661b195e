"""A single-threaded process that starts workers, reports how they end, and outlives none of them.

It runs no user code, so it can always act: when the node's end of the channel closes, it kills
each worker's whole process group, even one that is spinning in C code.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import time

from msgspec import Struct, msgpack

from sunglint.core.device import cuda_has_started
from sunglint.engines.embedded import startup, wire

Child = tuple[startup.Start, list[int]]

_TEMPLATE_EXIT_S = 1.0
# Threads that their library restarts after a fork.
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)
# With this set, `torch.cuda.is_available()` does not start CUDA.
_GENTLE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Serving(Struct, tag=True):
    """The server takes requests; or, with `refusal`, it never will."""

    refusal: str | None = None


class Began(Struct, tag=True):
    """The answer to the oldest unanswered request."""

    pid: int | None
    error: str = ""


class Ended(Struct, tag=True):
    pid: int
    exit_code: int
    """Negative for a signal."""


Report = Serving | Began | Ended


def request(channel: socket.socket, start: startup.Start, descriptors: list[int]) -> None:
    """Ask for a process. A worker's descriptors are its channel, stdout, stderr and tickets."""
    body = msgpack.encode(start)
    socket.send_fds(channel, [len(body).to_bytes(4, "little")], descriptors)
    channel.sendall(body)


def kill_group(pid: int) -> None:
    # A child that has only just been forked has no group of its own yet.
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def remove_all(paths: tuple[str, ...]) -> None:
    import shutil

    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)


def run(start: startup.ServerStart, channel: socket.socket) -> Child | None:
    """Serve until the node has gone. In a forked child, return what the child is to become."""
    refusal = _preload(start) if start.preload else None
    with contextlib.suppress(OSError):
        channel.sendall(wire.frame([Serving(refusal)]))
    return None if refusal else _Server(channel, start.leftovers).serve()


class _Server:
    def __init__(self, channel: socket.socket, leftovers: tuple[str, ...]) -> None:
        self._channel = channel
        self._leftovers = leftovers
        self._workers: set[int] = set()
        self._templates: set[int] = set()
        self._decode = msgpack.Decoder(startup.ServerStart | startup.WorkerStart).decode
        self._signals, self._signal_writer = os.pipe()
        os.set_blocking(self._signal_writer, False)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda number, frame: None)

    def serve(self) -> Child | None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready, _, _ = select.select([self._signals, self._channel.fileno()], [], [])
                if self._signals in ready:
                    if signal.SIGTERM in os.read(self._signals, 4096):
                        break
                    self._report(self._reap())
                if self._channel.fileno() in ready and (child := self._start_one()):
                    return child
        self._end()
        return None

    def _start_one(self) -> Child | None:
        header, descriptors, _, _ = socket.recv_fds(self._channel, 4, 4)
        size = int.from_bytes(header, "little")
        body = self._channel.recv(size, socket.MSG_WAITALL) if header else b""
        while header and len(body) < size and (more := self._channel.recv(size - len(body))):
            body += more
        if not header or len(body) < size:
            raise EOFError
        start = self._decode(body)
        is_worker = isinstance(start, startup.WorkerStart)
        try:
            if isinstance(start, startup.WorkerStart) and start.needs_exec:
                environment = os.environ | dict(start.setting.variables)
                streams = {"stdout": descriptors[1], "stderr": descriptors[2]}
                pid = startup.disown(
                    startup.execute(start, descriptors, env=environment, **streams)
                )
            elif (pid := os.fork()) == 0:
                self._leave_in_child()
                return start, descriptors
        except OSError as error:
            began = Began(None, str(error))
        else:
            (self._workers if is_worker else self._templates).add(pid)
            began = Began(pid)
        for descriptor in descriptors:
            os.close(descriptor)
        self._report([began])
        return None

    def _leave_in_child(self) -> None:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        os.close(self._signals)
        os.close(self._signal_writer)
        self._channel.close()

    def _reap(self) -> list[Report]:
        ended: list[Report] = []
        with contextlib.suppress(ChildProcessError):
            while (status := os.waitpid(-1, os.WNOHANG))[0]:
                pid = status[0]
                self._workers.discard(pid)
                self._templates.discard(pid)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # Its children.
                ended.append(Ended(pid, os.waitstatus_to_exitcode(status[1])))
        return ended

    def _report(self, reports: list[Report]) -> None:
        if reports:
            self._channel.sendall(wire.frame(reports))

    def _end(self) -> None:
        for pid in self._workers:
            kill_group(pid)
        # A template must be left time to kill its own workers.
        for pid in self._templates:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _TEMPLATE_EXIT_S
        self._reap()
        while (self._workers or self._templates) and (left := deadline - time.monotonic()) > 0:
            if select.select([self._signals], [], [], left)[0]:
                os.read(self._signals, 4096)
            self._reap()
        for pid in self._templates:
            kill_group(pid)
        # A signal may have ended only this server, and then the session still needs its files.
        self._channel.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while self._channel.recv(65536):
                    pass
            remove_all(self._leftovers)


def _preload(start: startup.ServerStart) -> str | None:
    """Import the template's modules. Return why it is not safe to fork from, if it is not."""
    assert start.setting is not None
    try:
        startup.apply(start.setting)
        _import_without_cuda(start.preload)
    except Exception as error:
        return f"importing its modules raised {error!r}"
    gc.freeze()
    torch = sys.modules.get("torch")
    if cuda_has_started() or (torch is not None and torch.cuda.is_initialized()):
        return "its modules started CUDA"
    if threading.active_count() > 1 or _native_threads():
        return "its modules started threads"
    return None


def _import_without_cuda(modules: tuple[str, ...]) -> None:
    """Many modules ask torch for GPUs as they load. A worker's GPUs are not known yet."""
    was_set = _GENTLE_CUDA_CHECK in os.environ
    os.environ.setdefault(_GENTLE_CUDA_CHECK, "1")
    for module in modules:
        importlib.import_module(module)
    if not was_set:  # That check misses a driver that is too old, so workers make the full one.
        os.environ.pop(_GENTLE_CUDA_CHECK, None)
    # Older versions of torch remember the first count, even from before CUDA has started.
    if (cuda := sys.modules.get("torch.cuda")) and hasattr(cuda.device_count, "cache_clear"):
        cuda.device_count.cache_clear()


def _native_threads() -> list[str]:
    def others() -> list[str]:
        names = []
        for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read().strip())
        return [name for name in names if name not in _FORK_SAFE_THREADS]

    if not os.path.isdir("/proc/self/task") or not others():
        return []
    # OpenBLAS stops its pool before a fork, so only threads that survive a trial count.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return others()
