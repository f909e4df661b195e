"""One process's log file, and the bounds on it and on the folder that it shares."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import sys

FILE_BYTES = 32 * 2**20
BACKUPS = 2
FOLDER_BYTES = 2**30
FOLDER_FILES = 1000


class LogFile(logging.handlers.RotatingFileHandler):
    """`is_ours` says that the folder holds only Serve's logs, so that old ones may be deleted."""

    def __init__(self, path: str, is_ours: bool) -> None:
        self._is_ours = is_ours
        self._has_failed = False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        super().__init__(path, "a", FILE_BYTES, BACKUPS, "utf-8", errors="backslashreplace")
        self._prune()

    def write(self, lines: str) -> None:
        self.handle(logging.makeLogRecord({"msg": lines}))

    def shouldRollover(self, record: logging.LogRecord) -> int:
        if self.stream and not os.path.exists(self.baseFilename):
            # Another process pruned it, or the user's own rotation moved it.
            self.stream.close()
            self.stream = self._open()
        return super().shouldRollover(record)

    def doRollover(self) -> None:
        super().doRollover()
        self._prune()

    def handleError(self, record: logging.LogRecord) -> None:
        """The standard one prints a traceback and the lines, each time that a full disk refuses."""
        if not self._has_failed:
            self._has_failed = True
            print(f"Cannot write to {self.baseFilename}: {sys.exc_info()[1]}", file=sys.stderr)

    def _prune(self) -> None:
        if not self._is_ours:
            return
        files = []
        with os.scandir(os.path.dirname(self.baseFilename)) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = 0
        for newer, (_, size, path) in enumerate(sorted(files, reverse=True)):
            total += size
            if total > FOLDER_BYTES or newer >= FOLDER_FILES:
                with contextlib.suppress(OSError):
                    os.unlink(path)
