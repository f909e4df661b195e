"""A worker's stdout and stderr, marked so that the node knows which task wrote what."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from sunglint.engines.embedded import wire


class _MarkingFile(io.FileIO):
    def __init__(self, descriptor: int, current_task: Callable[[], int]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._current_task = current_task
        self._marked = 0
        self._pipe = os.fstat(descriptor).st_ino

    def write(self, data: Any) -> int:
        task = self._current_task()
        # The program may have pointed the descriptor elsewhere, where a mark would be garbage.
        if task != self._marked and os.fstat(self.fileno()).st_ino == self._pipe:
            self._marked = task
            super().write(wire.TASK_MARK + task.to_bytes(8, "little"))
        view = memoryview(data).cast("B")
        written = 0
        while written < len(view):  # A signal may cut a long write short.
            written += super().write(view[written:])
        return written


def redirect(out: int, err: int, current_task: Callable[[], int]) -> None:
    """Unbuffered, so that nothing that was printed is lost with the process."""
    for name, standard, descriptor in (("stdout", 1, out), ("stderr", 2, err)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
        file = _MarkingFile(standard, current_task)
        setattr(sys, name, io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True))
