"""Choosing the session that a question is about, and bringing its history up to date."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from sunglint.core import session as connection
from sunglint.core.engine import ObjectInfo
from sunglint.history.reader import History, HistoryError
from sunglint.history.sessions import find_folder
from sunglint.util.state.exception import ServerUnavailable


@runtime_checkable
class ListsObjects(Protocol):
    def objects(self) -> list[ObjectInfo]: ...


@contextlib.contextmanager
def open_history(
    address: str | None, session: str | None, timeout: float, *, with_objects: bool = False
) -> Iterator[History]:
    """This process's session if it has one, else the live one, else the last one."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if address is not None and session is not None:
        raise ValueError("Pass address or session, not both.")
    engine = connection.current
    if address not in (None, "auto", engine and engine.session.address):
        session = address
    if engine is None or session not in (None, engine.session.name):
        engine = None
    else:
        session = engine.session.name
        if not engine.sync_history(timeout):
            warnings.warn(not_caught_up(timeout), stacklevel=4)
    try:
        with History(_folder(session, is_own=engine is not None), timeout) as history:
            if warning := history.warning(is_live=engine is not None):
                warnings.warn(warning, stacklevel=4)
            if with_objects:
                load_objects(history, engine)
            yield history
    except HistoryError as error:
        raise ServerUnavailable(str(error)) from None


def not_caught_up(timeout: float) -> str:
    return (
        f"The history writer did not catch up within {timeout:g} s, so this answer may lack the "
        "latest events."
    )


def load_objects(history: History, engine: object) -> None:
    if not isinstance(engine, ListsObjects):
        why = "cannot list them to this process" if history.state == "RUNNING" else "is not running"
        raise HistoryError(
            "Objects have no history: the embedded engine lists them, to a connected process or "
            f"the command line. The session {history.name} {why}."
        )
    history.load_objects(
        (each.object_id, each.size, each.place, each.holders) for each in engine.objects()
    )


def _folder(session: str | None, is_own: bool) -> str:
    try:
        return find_folder(session)
    except HistoryError:
        if not is_own:
            raise
        raise HistoryError(
            f"The history of this session, {session}, is not in this process's SUNGLINT_HOME. It "
            "is kept on the machine that started the session, if that could write it."
        ) from None
