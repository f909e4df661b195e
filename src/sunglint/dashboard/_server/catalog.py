"""The sessions that may be read. A request's text is compared with names, and is never a path."""

from __future__ import annotations

import contextlib
import hashlib
import os

from sunglint.dashboard._api.parameters import ApiError, Limit, Offset, next_offset
from sunglint.history import folders, sessions
from sunglint.history.folders import as_utf8
from sunglint.history.home import history_dir
from sunglint.history.reader import History, Row

_QUERY_TIMEOUT_S = 10


class Catalog:
    def __init__(self, session: str | None) -> None:
        """If `session` is a folder, it may be read wherever it is."""
        self._given = as_utf8(os.path.basename(session or ""))
        self._given_path = os.path.join(history_dir(), session) if session else None

    def open(self, name: str) -> History:
        path = self._path(name)
        if path is None or not os.path.isfile(os.path.join(path, folders.STORE_FILE)):
            raise ApiError(404, f"There is no session {name!r}. It may have been pruned.")
        if not self._is_plain(path):
            raise ApiError(403, f"The session {name!r} is, or holds, a symbolic link.")
        return History(path, _QUERY_TIMEOUT_S)

    def page(self, *, limit: Limit = 100, offset: Offset = 0) -> Row:
        known = self._folders()
        return {
            "rows": [_row(each) for each in known[offset : offset + limit]],
            "total": len(known),
            "next_offset": next_offset(len(known), limit, offset),
        }

    def version(self) -> Row:
        """It differs once a session has started, ended, gone or been written to."""
        marks = [
            (each.path, folders.has_writer(each.path) and self._last_write(as_utf8(each.name)))
            for each in sorted(self._folders(), key=lambda each: each.path)
        ]
        return {"version": hashlib.blake2b(ascii(marks).encode(), digest_size=8).hexdigest()}

    def session_version(self, name: str) -> Row:
        with self.open(name) as history:
            [(state, updated_at)] = history.execute("SELECT state, updated_at FROM session")
        return {"version": f"{state}-{updated_at}", "state": state}

    def _last_write(self, name: str) -> Row | None:
        """None for a session that is only starting, or cannot be read."""
        with contextlib.suppress(ApiError, OSError):
            return self.session_version(name)
        return None

    def _path(self, name: str) -> str | None:
        if name == self._given:
            return self._given_path
        with contextlib.suppress(FileNotFoundError):
            for entry in os.listdir(history_dir()):
                if as_utf8(entry) == name:
                    return os.path.join(history_dir(), entry)
        return None

    def _folders(self) -> list[folders.Folder]:
        """The one written last comes first."""
        known = {each.name: each for each in folders.session_folders()}
        if self._given_path and (given := folders.measure(self._given_path)):
            known[given.name] = given
        plain = [each for each in known.values() if self._is_plain(each.path)]
        return sorted(plain, key=lambda each: each.written_at, reverse=True)

    def _is_plain(self, path: str) -> bool:
        """A link could lead SQLite to a file outside the session."""
        if os.path.islink(path) and path != self._given_path:
            return False
        with contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
            return not any(entry.is_symlink() for entry in entries)
        return True


def _row(folder: folders.Folder) -> Row:
    return sessions.describe(folder) | {"name": as_utf8(folder.name), "path": as_utf8(folder.path)}
