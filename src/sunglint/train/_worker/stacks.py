"""Finds out where a rank is: from a side thread, or from outside if no Python code can run.

C code that holds the GIL silences every thread. `faulthandler` needs no GIL, so each worker has it
answer a signal into a named pipe, which a task on the same node reads.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from sunglint.core import session

_SIGNAL = signal.SIGURG
"""Ignored by default, so it harms no process. Schedulers and users take SIGUSR1 and SIGUSR2."""
_ANSWER_S = 2.0
_PAUSE_S = 0.1
_ENTRY_FILE = os.path.join(os.path.dirname(__file__), "actor.py")
_PLUMBING = tuple(os.path.join(os.path.dirname(__file__), f) for f in ("rank.py", "lines.py"))


class Activity(NamedTuple):
    stack: str
    collectives: int | None = None
    """How many collective operations the rank has begun, if its backend can tell."""
    in_collective: bool = False
    cpu_s: float | None = None
    """The loop's CPU time, which tells a long backward pass from one that waits."""


class CollectiveProbe(NamedTuple):
    """Lets a backend reveal that one rank waits in a collective while another waits in report."""

    begun: Callable[[], int | None]
    files: tuple[str, ...]
    """How the paths begin of the code in which a rank waits for a collective."""


_probe = CollectiveProbe(lambda: None, ())


def watch_collectives(probe: CollectiveProbe) -> None:
    global _probe
    _probe = probe


def activity(loop_thread: int | None, upload_thread: int | None) -> Activity:
    frames = _frames(loop_thread)
    stack = "".join(traceback.format_list(frames))
    if upload := _frames(upload_thread):
        stack += "  Its upload is at:\n" + "".join(traceback.format_list(upload))
    in_collective = bool(frames) and frames[-1].filename.startswith(_probe.files)
    return Activity(stack, _probe.begun(), in_collective, _cpu_s(loop_thread) if frames else None)


def _cpu_s(thread: int | None) -> float | None:
    clock_of = getattr(time, "pthread_getcpuclockid", None)  # macOS has none.
    return None if clock_of is None else time.clock_gettime(clock_of(thread))


def _frames(thread: int | None) -> list[traceback.FrameSummary]:
    """Without those that lead up to the user's code."""
    frame = sys._current_frames().get(thread or 0)
    frames = [] if frame is None else list(traceback.extract_stack(frame))
    start = max((i + 1 for i, f in enumerate(frames) if f.filename == _ENTRY_FILE), default=0)
    return [frame for frame in frames[start:] if frame.filename not in _PLUMBING]


def answer_from_outside() -> None:
    """Prepare this worker for `look_from_outside`. A run must not fail for want of that."""
    with contextlib.suppress(OSError):
        path = _pipe_path(os.getpid())
        with contextlib.suppress(FileExistsError):  # An earlier process had this pid.
            os.mkfifo(path, 0o600)
        faulthandler.register(_SIGNAL, os.open(path, os.O_RDWR | os.O_NONBLOCK))


def look_from_outside(pid: int) -> str:
    """Runs on the node of a worker that does not answer."""
    import psutil

    if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return f"  Its process is stopped, by a signal or a debugger. Try `kill -CONT {pid}`.\n"
    with open(os.open(_pipe_path(pid), os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
        pipe.read()  # An answer that came too late for the last look.
        os.kill(pid, _SIGNAL)
        dump = b""
        while select.select([pipe], [], [], _PAUSE_S if dump else _ANSWER_S)[0]:
            if not (more := pipe.read()):
                break
            dump += more
    if not dump:
        return "  Its process does not answer a signal. It may be blocked on a disk or a device.\n"
    return _loop_stack(dump.decode(errors="replace")) + "  It is in C code that holds the GIL.\n"


def _loop_stack(dump: str) -> str:
    """The dump has a paragraph for each thread, with the innermost call first."""
    entry = f'  File "{_ENTRY_FILE}"'
    for thread in reversed(dump.split("\n\n")):
        lines = thread.splitlines()[1:]
        for depth, line in enumerate(lines):
            if line.startswith(entry) and line.endswith(" in _run_to_its_end"):
                return "".join(f"{each}\n" for each in reversed(lines[:depth]))
    return dump


def _pipe_path(pid: int) -> str:
    return os.path.join(session.engine().session.temp_dir, f"train-stack-{pid}")
