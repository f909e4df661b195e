"""The process that owns a session's store.

python -m sunglint.history.writer CHANNEL_FD SESSION_NAME ENGINE
"""

from __future__ import annotations

import contextlib
import gc
import os
import selectors
import signal
import socket
import sys
import threading
import time

from sunglint.history import wire
from sunglint.history.limits import Limits
from sunglint.history.recorder import Recorder

COMMIT_DELAY_S = 0.4
"""Snapshots of one attempt that arrive within this time cost one write."""

_NICENESS = 3
"""Low enough to yield to tasks, and not so low that busy cores starve the writer."""


def run(channel: socket.socket, session_name: str, engine: str) -> None:
    """Store what a `Feed` sends, and return once it has closed and everything is stored."""
    if threading.current_thread() is threading.main_thread():
        _become_background_process()
    recorder = Recorder(session_name, engine, Limits.from_environment())
    with channel, selectors.DefaultSelector() as selector:
        channel.setblocking(False)
        selector.register(channel, selectors.EVENT_READ)
        buffer, unsent = bytearray(), bytearray()
        tokens: list[int] = []
        commit_at: float | None = None
        while True:
            selector.modify(channel, selectors.EVENT_READ | (selectors.EVENT_WRITE * bool(unsent)))
            selector.select(None if commit_at is None else max(0, commit_at - time.monotonic()))
            if not _read(channel, buffer):
                break
            for body in wire.take_frames(buffer):
                commit_at = commit_at or time.monotonic() + COMMIT_DELAY_S
                recorder.waiting_bytes += len(body)
                for message in wire.decode(body):
                    if isinstance(message, wire.Sync):
                        tokens.append(message.token)
                    else:
                        recorder.add(message)
            is_due = commit_at is not None and time.monotonic() >= commit_at
            if tokens or is_due or recorder.is_full:
                warning = recorder.commit()
                unsent += wire.frame(wire.Reply(tokens, recorder.stored, recorder.dropped, warning))
                tokens, commit_at = [], recorder.retry_at
            _write(channel, unsent)
        warning = recorder.close()
        _write(
            channel, unsent + wire.frame(wire.Reply([], recorder.stored, recorder.dropped, warning))
        )
        if warning:
            # There may be no engine left to pass it on.
            with contextlib.suppress(OSError):
                print(warning, file=sys.stderr, flush=True)


def _read(channel: socket.socket, buffer: bytearray) -> bool:
    """Add to `buffer` what has arrived. Return False at the end of the channel."""
    try:
        data = channel.recv(2**18)
    except BlockingIOError:
        return True
    except ConnectionError:
        return False
    buffer += data
    return bool(data)


def _write(channel: socket.socket, unsent: bytearray) -> None:
    try:
        if unsent:
            del unsent[: channel.send(unsent)]
    except BlockingIOError:
        pass
    except OSError:
        unsent.clear()


def _become_background_process() -> None:
    # The channel ends when the engine does, and what the engine says last matters most.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(max(0, _NICENESS - os.nice(0)))
    # After a fork, collecting the parent's objects would copy their pages.
    gc.freeze()
    gc.set_threshold(100_000)


if __name__ == "__main__":
    run(socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3])
