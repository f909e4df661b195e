"""Reports on their way from the barrier to the run's folder, strictly in order. No I/O."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from sunglint.train._storage.index import ValidationRequest
from sunglint.train._storage.layout import Upload
from sunglint.train._worker.messages import Line, Report


@dataclass
class Pending:
    """One meeting in `report()`."""

    reports: dict[int, Report]
    upload: Upload | None
    """Where its checkpoint goes, if it has one."""
    since: float
    uploading: set[int]
    """The ranks whose files are still on their way."""
    listeners: list[tuple[int, Line]]
    """Who waits to be told that it is stored."""
    names: dict[int, str] = field(default_factory=dict)
    """The checkpoint to which each rank has added its files."""

    @property
    def validation(self) -> ValidationRequest | None:
        """That of the first rank to ask for one."""
        asked = (report.validation for report in self.reports.values())
        return next((request for request in asked if request is not None), None)

    @property
    def released(self) -> list[int]:
        """The ranks that have nothing to upload and nothing to wait for."""
        held = self.uploading | {rank for rank, _ in self.listeners}
        return [rank for rank in self.reports if rank not in held]


class ReportQueue:
    def __init__(self) -> None:
        self._pending: deque[Pending] = deque()

    @property
    def oldest(self) -> Pending | None:
        return self._pending[0] if self._pending else None

    def add(self, reports: dict[int, Report], upload: Upload | None, now: float) -> Pending:
        uploading = {rank for rank, report in reports.items() if report.has_checkpoint}
        # Often only the rank with the checkpoint says ASYNC. To hold the others would undo that.
        in_background = any(report.in_background for report in reports.values())
        held = [] if in_background else [rank for rank in reports if rank not in uploading]
        pending = Pending(reports, upload, now, uploading, [(rank, Line.CALLS) for rank in held])
        self._pending.append(pending)
        return pending

    def uploaded(self, rank: int, name: str) -> None:
        """A rank uploads in the order of its reports, so this is about the oldest that it owes."""
        pending = next(each for each in self._pending if rank in each.uploading)
        pending.uploading.remove(rank)
        pending.names[rank] = name
        pending.listeners.append((rank, Line.UPLOADS))

    def awaits(self, rank: int) -> bool:
        return any(rank in each.uploading for each in self._pending)

    def pop_complete(self) -> Pending | None:
        if self._pending and not self._pending[0].uploading:
            return self._pending.popleft()
        return None
