"""Shows how far an execution has come: bars on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING

from sunglint.core.console import is_terminal, write
from sunglint.data._execution.figures import ExecutionFigures, OperatorFigures
from sunglint.data._insight.stats import duration, headline, printable, title

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

BARS_AFTER_S = 0.5
FIRST_LINE_S = 10.0
_LONGEST_GAP_S = 120.0
_UNATTENDED_S = 2.0

_terminal = threading.Lock()
"""Held by the one execution that has bars on the screen."""


class Progress:
    """Says nothing of a quick execution."""

    def __init__(self) -> None:
        self._bars: _Bars | None = None
        self._next_line_s = FIRST_LINE_S
        self._has_spoken = False

    def show(self, figures: ExecutionFigures) -> None:
        # A consumer that is busy with work of its own has its own use for the terminal.
        is_awaited = figures.consumer_s < figures.wall_s / 2
        is_due = is_awaited and figures.wall_s >= BARS_AFTER_S
        if self._bars is None and is_due and is_terminal(sys.stderr):
            self._bars = _Bars.open()
        if self._bars and self._bars.draw(figures):
            self._has_spoken = True
        elif figures.wall_s >= self._next_line_s:
            self._next_line_s = figures.wall_s + min(figures.wall_s, _LONGEST_GAP_S)
            self._has_spoken = True
            write(f"{plain_line(figures)}\n")

    def end(self, figures: ExecutionFigures) -> None:
        if self._bars:
            self._bars.close()
        if self._has_spoken:
            write(f"{headline(figures)}\n")


def plain_line(figures: ExecutionFigures) -> str:
    working = [f"{each.name}: {_so_far(each)}" for each in figures.operators if not each.finished]
    doing = "; ".join(working) or "preparing its tasks"
    return printable(f"{title(figures)}, after {duration(figures.wall_s)}: {doing}")


def _so_far(operator: OperatorFigures) -> str:
    def out_of(done: int, expected: int | None) -> str:
        return f"{done:,}" if expected is None else f"{done:,} of {expected:,}"

    parts = [] if operator.writes else [f"{out_of(operator.rows_out, operator.rows_expected)} rows"]
    if operator.writes or operator.tasks_expected:
        parts.append(f"{out_of(operator.tasks_done, operator.tasks_expected)} tasks")
    if operator.actors:
        parts.append(f"a pool of {operator.actors}")
    return ", ".join(parts)


def _share_done(operator: OperatorFigures) -> float | None:
    if operator.finished:
        return 1
    if operator.rows_expected:
        return operator.rows_out / operator.rows_expected
    return operator.tasks_done / operator.tasks_expected if operator.tasks_expected else None


class _Bars:
    """Thread-safe. They go by themselves if the reader stops asking, as at a Python prompt."""

    def __init__(self, live: Live) -> None:
        self._live: Live | None = live
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None

    @classmethod
    def open(cls) -> _Bars | None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True)
        if console.is_dumb_terminal or not _terminal.acquire(blocking=False):
            return None
        # What is printed meanwhile goes above the bars, unless it was bound for a file.
        shares_screen = is_terminal(sys.stdout)
        live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=shares_screen
        )
        return cls(live)

    def draw(self, figures: ExecutionFigures) -> bool:
        """Return whether they are still on the screen."""
        with self._lock:
            if self._live is None:
                return False
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(_UNATTENDED_S, self.close)
            self._timer.daemon = True
            self._timer.start()
            with contextlib.suppress(OSError):
                self._live.start()
                self._live.update(_table(figures), refresh=True)
            return True

    def close(self) -> None:
        with self._lock:
            live, self._live = self._live, None
            if self._timer:
                self._timer.cancel()
            if live:
                try:
                    with contextlib.suppress(OSError):
                        live.stop()
                finally:
                    _terminal.release()


def _table(figures: ExecutionFigures) -> Table:
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(Column(max_width=48), Column(), Column(no_wrap=True), padding=(0, 2))
    table.add_row(Text(printable(title(figures)), "bold"), "", duration(figures.wall_s))
    for operator in figures.operators:
        share = _share_done(operator)
        bar = ProgressBar(total=None if share is None else 1, completed=share or 0, width=20)
        name = Text(printable(operator.name), no_wrap=True, overflow="ellipsis")
        table.add_row(name, bar, _so_far(operator))
    return table
