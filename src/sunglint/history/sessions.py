"""Finding and describing the sessions that have a history."""

from __future__ import annotations

import contextlib
import os

from sunglint.history import folders
from sunglint.history.home import history_dir
from sunglint.history.reader import History, HistoryError, Row
from sunglint.history.schema import OPEN


def find_folder(session: str | None) -> str:
    """The folder of a session given by name or path. By default the live one, else the last."""
    if session is None:
        known = folders.session_folders()
        if not known:
            raise HistoryError(
                f"There is no history in {history_dir()} yet. Run a program first, or set "
                "SUNGLINT_HOME to the folder that it used."
            )
        live = [folder for folder in known if folders.has_writer(folder.path)]
        return (live or known)[-1].path
    path = os.path.abspath(os.path.expanduser(session))
    for folder in (
        os.path.join(history_dir(), session),
        path,
        path.removesuffix(folders.STORE_FILE),
    ):
        if os.path.isfile(os.path.join(folder, folders.STORE_FILE)):
            return os.path.abspath(folder)
    raise HistoryError(
        f"There is no history of a session {session!r} in {history_dir()}. "
        "`sunglint sessions list` shows those that have one."
    )


def describe_all() -> list[Row]:
    """One row for each session, the last one first."""
    return [describe(folder) for folder in reversed(folders.session_folders())]


def describe(folder: folders.Folder) -> Row:
    row: Row = dict.fromkeys(
        ("name", "state", "engine", "start_time_ms", "end_time_ms", "attempts", "failed")
    )
    row.update(name=folder.name, state="UNREADABLE", size_bytes=folder.size, entrypoint=None)
    with contextlib.suppress(HistoryError), History(folder.path) as history:
        for values in history.execute(
            "SELECT state, engine, CAST(started_at * 1000 AS INTEGER), "
            "CASE WHEN state != 'RUNNING' THEN CAST(updated_at * 1000 AS INTEGER) END, "
            "(SELECT ifnull(sum(total), 0) FROM ended_counts) "
            f"+ (SELECT count(*) FROM attempts WHERE {OPEN}), "
            "(SELECT ifnull(sum(total), 0) FROM ended_counts WHERE state = 'FAILED') FROM session"
        ):
            row.update(zip(list(row)[1:], values, strict=False))
        row["entrypoint"] = history.entrypoint
    return {**row, "path": folder.path}
