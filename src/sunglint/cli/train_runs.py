"""Finds training runs' folders, and reads them as rows."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from typing import Any

from sunglint.cli.errors import CommandError
from sunglint.cli.output import Row, note, printable
from sunglint.core.storage.location import Location
from sunglint.core.uris import is_uri
from sunglint.history import folders
from sunglint.history.reader import History, HistoryError
from sunglint.train._storage.catalog import find_index, observe_checkpoints, require_index
from sunglint.train._storage.growing_file import parts
from sunglint.train._storage.layout import LOGS, log_file
from sunglint.train._storage.story import ENDS, Attempt, Story, records

_DEFAULT_STORAGE = "~/ray_results"
_DEEPEST = 64
_VALIDATION = ("checkpoint", "status", "seconds", "node_id", "reason", "error")


def known_runs() -> list[Row]:
    """A remote run is only named: reading it would take its server and its credentials."""
    default = Location.parse(_DEFAULT_STORAGE)
    recorded = _recorded_runs()
    local = {path for path in recorded if not is_uri(path)}
    local.update((default / name).path for name in default.names())
    remote = [{"name": name, "path": path} for path, name in recorded.items() if is_uri(path)]
    return [*_summaries(list(map(Location, local))), *remote]


def runs_in(storage_path: str) -> list[Row]:
    root = Location.parse(storage_path, what="the storage path")
    if not root.is_folder():
        raise CommandError(printable(f"There is no folder {root}."))
    return _summaries([root]) or _summaries([root / name for name in root.names()])


def find_run(run: str) -> Location:
    """A path or a URI is taken as it is. A name means the last run that had it."""
    folder = Location.parse(run, what="the run")
    if "/" in run or find_index(folder) is not None:
        require_index(folder)
        return folder
    paths = [path for path, name in _recorded_runs().items() if name == run]
    paths.append((Location.parse(_DEFAULT_STORAGE) / run).path)
    paths = [p for p in dict.fromkeys(paths) if is_uri(p) or find_index(Location(p)) is not None]
    if not paths:
        raise CommandError(
            f"There is no run named {run!r} here, in {_DEFAULT_STORAGE} or in the history. "
            "Give its folder's path, or see: sunglint train list"
        )
    if len(paths) > 1:
        note(f"This is the last run of that name. The others: {', '.join(paths[1:])}")
    return Location.parse(paths[0], what="the run")


def describe(folder: Location) -> Row:
    story = Story.observe(folder)
    stored = observe_checkpoints(folder)
    latest = max((entry for entry, _ in stored), key=lambda entry: entry.number, default=None)
    metrics = story.last_metrics if story.report_count or latest is None else latest.metrics
    return {
        **_summary(folder, story),
        "goodput": story.goodput,
        "metrics": _finite(metrics),
        "dropped_rows": dict(story.dropped_rows),
        "attempts": list(map(_attempt, story.attempts)),
        "timeline": [
            {"time_ms": _ms(each.at), "attempt": each.attempt, "state": each.state}
            | {"reason": each.reason, "fault": each.fault and each.fault.to_dict()}
            for each in story.timeline
        ],
        "checkpoints": [
            {"name": entry.name, "time_ms": _ms(entry.at), "size_bytes": entry.size or None}
            | {"status": entry.status, "reason": entry.reason, "latest": entry is latest}
            | {"metrics": _finite(entry.metrics), "path": str(checkpoint._location)}
            for entry, checkpoint in stored
        ],
        "validations": [
            {"time_ms": _ms(record["at"]), "metrics": _finite(record.get("metrics") or {})}
            | {name: record.get(name) for name in _VALIDATION}
            for record in story.validations
        ],
    }


def reports(folder: Location, attempt: int | None) -> list[Row]:
    return [
        {"time_ms": _ms(record["at"]), "attempt": record["attempt"]}
        | {"checkpoint": record.get("checkpoint"), "metrics": _finite(record["metrics"])}
        for record in records(folder)
        if record["kind"] == "report" and attempt in (None, record["attempt"])
    ]


def logs(folder: Location, rank: int, attempt: int | None) -> dict[int, list[Location]]:
    """The parts of a rank's log, by attempt."""
    named = (re.fullmatch(r"attempt-(\d+)", name) for name in (folder / LOGS).names())
    numbers = [attempt] if attempt else sorted(int(match[1]) for match in named if match)
    found = {number: list(parts(log_file(folder, number, rank))) for number in numbers}
    return {number: files for number, files in found.items() if files}


def _recorded_runs() -> dict[str, str]:
    """The name of each run that a session's history knows, by its path; the last first."""
    begun: list[tuple[float, str]] = []
    for session in folders.session_folders():
        with contextlib.suppress(HistoryError), History(session.path) as history:
            begun += history.execute(
                "SELECT at, fields FROM library_events WHERE kind = 'train.run'"
            )
    runs = (json.loads(fields) for _, fields in sorted(begun, reverse=True))
    return {run["path"]: run["name"] for run in runs if run.get("path")}


def _summaries(places: list[Location]) -> list[Row]:
    rows: list[Row] = []
    for folder in places:
        try:
            if (index := find_index(folder)) is not None:
                count = sum(1 for _ in index)
                rows.append({**_summary(folder, Story.observe(folder)), "checkpoints": count})
        except (OSError, ValueError) as error:
            note(f"{folder} is left out. {error}")
    return rows


def _summary(folder: Location, story: Story) -> Row:
    last = story.timeline[-1] if story.timeline else None
    return {
        "name": os.path.basename(folder.path),
        "state": last and last.state,
        "start_time_ms": last and _ms(story.timeline[0].at),
        "end_time_ms": _ms(last.at) if last and last.state in ENDS else None,
        "attempts": last and len(story.attempts),
        "reports": last and story.report_count,
        "path": folder.uri or folder.path,
    }


def _attempt(attempt: Attempt) -> Row:
    end = attempt.outcome
    return {
        "attempt": attempt.number,
        "start_time_ms": _ms(attempt.started_at),
        "end_time_ms": end and _ms(end.at),
        "workers": attempt.workers,
        "reports": attempt.reports,
        "outcome": end and end.state,
        "fault": end.fault.to_dict() if end and end.fault else None,
        "reason": end and end.reason,
        "errors": attempt.errors,
    }


def _ms(at: float | None) -> int | None:
    return None if at is None else round(at * 1000)


def _finite(value: Any, depth: int = 0) -> Any:
    """Strict JSON has no NaN or Infinity, so those become text."""
    if depth == _DEEPEST and isinstance(value, dict | list):
        return "..."
    if isinstance(value, dict):
        return {key: _finite(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each, depth + 1) for each in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
