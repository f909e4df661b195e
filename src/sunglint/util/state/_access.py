"""Choosing the session that a question is about, and bringing its history up to date."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

from sunglint.core import session as connection
from sunglint.history.reader import History, HistoryError
from sunglint.history.sessions import find_folder
from sunglint.util.state.exception import ServerUnavailable


@contextlib.contextmanager
def open_history(address: str | None, session: str | None, timeout: float) -> Iterator[History]:
    """This process's session if it has one, else the live one, else the last one."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if address is not None and session is not None:
        raise ValueError("Pass address or session, not both.")
    engine = connection.current
    if address not in (None, "auto", engine and engine.session.address):
        session = address
    if engine is not None and session in (None, engine.session.name):
        session = engine.session.name
        if not engine.sync_history(timeout):
            warnings.warn(
                f"The history writer did not catch up within {timeout:g} s, so this answer may "
                "lack the latest events.",
                stacklevel=2,
            )
    try:
        with History(find_folder(session), timeout) as history:
            yield history
    except HistoryError as error:
        raise ServerUnavailable(str(error)) from None


def load_objects(history: History) -> None:
    raise NotImplementedError
