"""Steps that also have a part in the process that runs the dataset."""

from __future__ import annotations

from typing import Any

from sunglint.data._plan.step import Step


class Listener:
    """Hears what one step reports from its tasks, during one execution."""

    def receive(self, note: Any) -> None:
        """Called once for each note, despite retries. An error raised here fails the execution."""

    def close(self) -> None:
        """The execution has ended, in whatever way."""


class AttendedStep(Step):
    def opened(self) -> tuple[Step, Listener]:
        """Begin an execution: the step that its tasks are to run, and who hears their notes."""
        return self, Listener()
