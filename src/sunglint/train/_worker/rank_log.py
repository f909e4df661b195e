"""Copies all that a worker prints, from Python, C or a child process, into the run's folder.

The copying is done by `tee`, in processes of its own. A thread could not: it needs the GIL, so C
code that prints much would block for ever, and it would die with the rank's last words unread.
Where files cannot be appended to, `tee` fills a spool on the node, which is sent on each second,
and what a killed rank leaves there is fetched when its group has stopped.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, TextIO

from sunglint.core import session
from sunglint.train._group.on_node import run_on_nodes
from sunglint.train._storage.growing_file import PART_BYTES, SEND_AFTER_S, GrowingFile, parts
from sunglint.train._storage.layout import Storage, log_file

logger = logging.getLogger("sunglint.train")

_LAST_LINES_S = 0.25
"""`tee` ends at once, unless a child of the rank still holds its pipe."""
_DRAIN_S = 2.0


class LogName(NamedTuple):
    storage: Storage
    run_id: str
    attempt: int
    rank: int

    def spool(self) -> str:
        name = f"train-log-{self.run_id}-{self.attempt}-{self.rank}"
        return os.path.join(session.engine().session.temp_dir, name)


class RankLog:
    """From its making until `close`. A run does not fail for want of a log."""

    def __init__(self, name: LogName) -> None:
        file = log_file(name.storage.folder, name.attempt, name.rank)
        self._path = file.path if file.is_local else name.spool()
        self._tees: list[tuple[int, int, subprocess.Popen[bytes]]] = []
        self._streams = sys.stdout, sys.stderr
        self._closing = threading.Event()
        self._sender: threading.Thread | None = None
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            _flush()
            with open(self._path, "ab") as held:
                if not file.is_local:  # Each `tee` keeps this lock until it has written all.
                    fcntl.flock(held, fcntl.LOCK_EX)
                for descriptor in (1, 2):
                    self._tee(descriptor, held.fileno())
            # `print` would write a line in pieces, between which the other stream's could land.
            sys.stdout, sys.stderr = _by_lines(1), _by_lines(2)
        except OSError as error:
            logger.warning("Rank %d's output is not kept in %s: %s", name.rank, file, error)
        if self._tees and not file.is_local:
            self._sender = threading.Thread(
                target=self._send, args=(GrowingFile(file),), name="train-log", daemon=True
            )
            self._sender.start()

    def close(self, last_words: str = "") -> None:
        """`last_words` go into the log alone."""
        _flush()
        sys.stdout, sys.stderr = self._streams
        for descriptor, original, _ in self._tees:
            os.dup2(original, descriptor)
            os.close(original)
        give_up_at = time.monotonic() + _LAST_LINES_S
        for _, _, tee in self._tees:
            with contextlib.suppress(subprocess.TimeoutExpired):
                tee.wait(max(0.0, give_up_at - time.monotonic()))
        if last_words:
            with contextlib.suppress(OSError), open(self._path, "ab") as file:
                file.write(last_words.encode(errors="backslashreplace"))
        self._closing.set()
        if self._sender is not None:
            self._sender.join()

    def _tee(self, descriptor: int, held: int) -> None:
        tee = subprocess.Popen(
            ["tee", "-a", self._path],
            stdin=subprocess.PIPE,
            stdout=descriptor,
            stderr=subprocess.DEVNULL,
            pass_fds=[held],
            # It must outlast a kill of the rank's process group, and go on ignoring SIGPIPE.
            start_new_session=True,
            restore_signals=False,
        )
        assert tee.stdin is not None
        with tee.stdin:
            self._tees.append((descriptor, os.dup(descriptor), tee))
            os.dup2(tee.stdin.fileno(), descriptor)

    def _send(self, log: GrowingFile) -> None:
        with open(self._path, "rb", 0) as spool:
            while not self._closing.wait(SEND_AFTER_S):
                _copy_rest(spool, log)
            _copy_rest(spool, log)
        log.close()


def collect_logs(logs: Sequence[tuple[str, LogName]]) -> None:
    """Once a group has stopped: send what its logs lack from each rank's node, and clean up."""
    spooled = {name.rank: (node, name) for node, name in logs if name.storage.local_path is None}
    run_on_nodes(_salvage, spooled)


def _salvage(name: LogName) -> None:
    file = log_file(name.storage.folder, name.attempt, name.rank)
    with contextlib.suppress(FileNotFoundError), open(name.spool(), "rb", 0) as spool:
        os.remove(name.spool())
        waiter = threading.Thread(target=fcntl.flock, args=(spool, fcntl.LOCK_SH), daemon=True)
        waiter.start()
        waiter.join(_DRAIN_S)
        if os.fstat(spool.fileno()).st_size:
            sizes = file.parent.tree()
            spool.seek(sum(sizes[part.name] or 0 for part in parts(file)))
            with contextlib.closing(GrowingFile(file)) as log:
                _copy_rest(spool, log)


def _copy_rest(spool: BinaryIO, log: GrowingFile) -> None:
    while data := spool.read(PART_BYTES):
        log.write(data)
        log.flush()
        if len(data) < PART_BYTES:
            return


def _by_lines(descriptor: int) -> TextIO:
    return open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The loop may have closed or replaced it.
            stream.flush()
    ctypes.CDLL(None).fflush(None)
