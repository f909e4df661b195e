"""A worker's end of its lines to the controller, which fetches each message with a waiting call."""

from __future__ import annotations

from queue import SimpleQueue

from sunglint.train._worker.messages import Line, Message, Reply


class RunEnded(RuntimeError):
    def __init__(
        self, message: str = "The training run that this call belongs to has ended."
    ) -> None:
        super().__init__(message)


class Lines:
    def __init__(self) -> None:
        self._outboxes: list[SimpleQueue[Message | Exception | None]] = [
            SimpleQueue() for _ in Line
        ]
        self._inboxes: list[SimpleQueue[Reply | None]] = [SimpleQueue() for _ in Line]
        self._closed = False

    def ask(self, line: Line, message: Message) -> Reply:
        """For one thread at a time on each line."""
        if not self._closed:
            self._outboxes[line].put(message)
            if (reply := self._inboxes[line].get()) is not None:
                return reply
        raise RunEnded

    def fail(self, line: Line, error: Exception) -> None:
        """Fail the worker now, wherever its loop is."""
        self._outboxes[line].put(error)

    def exchange(self, line: Line, reply: Reply | None) -> Message | None:
        """Answer the last message, and wait for the next. None says that there will be no more."""
        if self._closed:
            return None
        if reply is not None:
            self._inboxes[line].put(reply)
        if isinstance(message := self._outboxes[line].get(), Exception):
            raise message
        return message

    def close(self) -> None:
        self._closed = True
        for line in Line:
            self._outboxes[line].put(None)
            self._inboxes[line].put(None)
