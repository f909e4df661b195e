"""A file that only grows, such as the journal or a log, also where nothing can be appended.

Its bytes are those of NAME, NAME.1, NAME.2 and so on. Locally, the last part is appended to.
Elsewhere a writer begins a new part, and replaces it with a longer one until it is full.
"""

from __future__ import annotations

import itertools
import logging
import os
import threading
from collections.abc import Iterator

from sunglint.core.storage.location import Location

logger = logging.getLogger("sunglint.train")

PART_BYTES = 1 << 20
SEND_AFTER_S = 1.0
_MOST_HELD_BYTES = 64 << 20


def _part(file: Location, number: int) -> Location:
    return file.parent / f"{file.name}.{number}" if number else file


def parts(file: Location) -> Iterator[Location]:
    return itertools.takewhile(Location.is_file, (_part(file, n) for n in itertools.count()))


class GrowingFile:
    """The one writer of such a file. Any thread may call it, and it never raises.

    What cannot be written, on a full disk for one, is warned of and goes with the next write.
    """

    def __init__(self, file: Location) -> None:
        self._file = file
        self._held = bytearray()
        """What the file lacks. An unfilled remote part stays here too, to be sent again."""
        self._sent = 0
        self._number: int | None = None
        self._descriptor: int | None = None
        self._timer: threading.Timer | None = None
        self._failing = False
        # Reentrant, since a signal handler or the warning below may write to a log.
        self._holding, self._sending = threading.RLock(), threading.RLock()
        self._busy = False

    def write(self, data: bytes) -> None:
        with self._holding:
            if len(self._held) < _MOST_HELD_BYTES:
                self._held += data
            if not self._file.is_local and self._timer is None:
                self._timer = threading.Timer(SEND_AFTER_S, self.flush)
                self._timer.daemon = True
                self._timer.start()
        if self._file.is_local:
            self.flush()

    def flush(self) -> None:
        with self._sending:
            if self._busy:
                return
            self._busy = True
            try:
                self._append() if self._file.is_local else self._send()
                self._failing = False
            except Exception as error:  # Each fsspec driver has errors of its own.
                if not self._failing:
                    logger.warning("Cannot write to %s. The run goes on. %s", self._file, error)
                self._failing = True
            finally:
                self._busy = False

    def close(self) -> None:
        with self._sending:
            self.flush()
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _append(self) -> None:
        while self._held:
            if self._descriptor is None:
                self._file.parent.make_folder()
                *_, last = self._file, *parts(self._file)
                self._descriptor = os.open(last.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                size = os.fstat(self._descriptor).st_size
                if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                    self._held[:0] = b"\n"  # The last writer was cut off within a line.
            del self._held[: os.write(self._descriptor, bytes(self._held))]

    def _send(self) -> None:
        with self._holding:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, data = None, bytes(self._held)
        if len(data) == self._sent:
            return
        if self._number is None:
            self._file.parent.make_folder()
            self._number = len(list(parts(self._file)))
        _part(self._file, self._number).write(data)
        self._sent = len(data)
        if self._sent >= PART_BYTES:
            with self._holding:
                del self._held[: self._sent]
            self._number, self._sent = self._number + 1, 0
