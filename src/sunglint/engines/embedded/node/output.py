"""Reads what a worker prints, and passes it to its driver and to the history."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Literal

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.node.poller import Poller
from sunglint.engines.embedded.scheduler.model import Worker
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history.events import LogChunk

_PART_LINE_S = 0.1
_READ_SIZE = 1 << 17


class OutputPipe:
    """One of a worker's two streams."""

    def __init__(
        self,
        state: State,
        poller: Poller,
        worker: Worker,
        stream: Literal["out", "err"],
        descriptor: int,
        show: Callable[[int, wire.Output], None],
    ) -> None:
        self._state = state
        self._poller = poller
        self._worker = worker
        self._stream = stream
        self._descriptor = descriptor
        self._show = show
        self._part_line = b""
        self._offset = 0
        self._marked_task = 0
        self._task: tuple[int | None, int] = (None, 0)
        self._source = ""
        os.set_blocking(descriptor, False)
        # Urgent, so that a task's lines come before its result.
        poller.add(descriptor, self.read, urgent=True)

    def read(self) -> None:
        try:
            data = os.read(self._descriptor, _READ_SIZE)
        except BlockingIOError:
            return
        if not data:
            self._poller.remove(self._descriptor)
        first, *marked = data.split(wire.TASK_MARK)
        self._take(first)
        for piece in marked:
            self.flush()
            self._marked_task = int.from_bytes(piece[:8], "little")
            self._take(piece[8:])

    def flush(self) -> None:
        """Pass on a line that has no end yet."""
        line, self._part_line = self._part_line, b""
        self._emit(line)

    def close(self) -> None:
        self.read()
        self.flush()
        self._poller.remove(self._descriptor)
        os.close(self._descriptor)

    def _take(self, data: bytes) -> None:
        if not data:
            return
        worker = self._worker
        # What C code or a child process writes carries no mark.
        task = worker.tasks.get(self._marked_task) or next(iter(worker.tasks.values()), None)
        self._task = (task.id, task.attempt) if task else (None, 0)
        name = task.name if task else worker.last_name
        self._source = worker.actor.spec.class_name if worker.actor else name

        was_waiting = bool(self._part_line)
        lines, newline, self._part_line = (self._part_line + data).rpartition(b"\n")
        self._emit(lines + newline)
        if len(self._part_line) > _READ_SIZE:
            self.flush()
        elif self._part_line and (newline or not was_waiting):
            self._state.after(_PART_LINE_S, self._flush_if_still_at, self._offset)

    def _flush_if_still_at(self, state: State, offset: int) -> None:
        if self._offset == offset:
            self.flush()

    def _emit(self, data: bytes) -> None:
        if data:
            worker, state = self._worker, self._state
            chunk = LogChunk(worker.id, self._stream, self._offset, state.wall, data, *self._task)
            state.history.append(chunk)
            self._offset += len(data)
            source = f"{self._source} pid={worker.pid}"
            self._show(worker.launch.job_id, wire.Output(source, self._stream == "err", data))
