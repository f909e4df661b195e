"""Turns Ctrl-C and SIGTERM into an abort, at moments when the controller can act on one."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class SignalGate:
    """While entered, a signal raises KeyboardInterrupt if the gate is open, and otherwise waits.

    Only the main thread gets signals, so on any other this does nothing.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._is_open = False
        self._waiting = False
        self._pid = os.getpid()
        self.received: signal.Signals | None = None
        """The first signal."""

    def __enter__(self) -> SignalGate:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that was set from C, and could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *failure: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def set(self, *, is_open: bool) -> Iterator[None]:
        """Open or close the gate for a while."""
        before = self._is_open
        try:
            self._is_open = is_open
            self._let_in()
            yield
        finally:
            self._is_open = before
        self._let_in()

    def acknowledge(self) -> None:
        """The interruption has arrived. Until then it is raised again, in case it was swallowed."""
        self._waiting = False

    def pass_on(self) -> None:
        """Give the signal to the handler that it would have reached, and then end the program."""
        if self.received is None:
            return
        if callable(handler := self._previous[self.received]):
            handler(self.received, None)
        if self.received is signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.received)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A hook has forked.
            self.__exit__()
            signal.raise_signal(number)
            return
        self.received = self.received or signal.Signals(number)
        self._waiting = True
        self._let_in()

    def _let_in(self) -> None:
        if self._is_open and self._waiting:
            # For SIGTERM too: it is the one exception that every blocking call lets through.
            raise KeyboardInterrupt
