"""The options that the history commands share, and how their text is read."""

from __future__ import annotations

import contextlib
import datetime
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.output import Format, note, printable
from sunglint.exceptions import RayError
from sunglint.history import query
from sunglint.history.resources import OBJECTS, RESOURCES, Resource

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.admin import Admin
    from sunglint.history.reader import History


def session_names() -> list[str]:
    """For completion. A shell evaluates what it is offered, so only plain names are."""
    from sunglint.history.folders import session_folders

    return [each.name for each in session_folders() if re.fullmatch(r"[\w.-]+", each.name)]


SessionOption = Annotated[
    str | None,
    typer.Option(
        "--session",
        "--address",
        "-s",
        help="A session's name, address or folder. By default the live session, else the last one.",
        autocompletion=session_names,
    ),
]
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print it.")
]
TimeoutOption = Annotated[float, typer.Option(min=0.001, help="The most seconds to take.")]

_SYNC_S = 5.0
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@contextlib.contextmanager
def reading(
    session: str | None, timeout: float, resource: Resource | None = None
) -> Iterator[History]:
    """The history of a session, brought up to date if its engine can be reached."""
    from sunglint.history.reader import History, HistoryError
    from sunglint.history.sessions import find_folder
    from sunglint.util.state._access import load_objects, not_caught_up

    try:
        with connecting(session) as engine:
            wait_s = min(timeout, _SYNC_S)
            if engine is not None and not engine.sync_history(wait_s):
                note(not_caught_up(wait_s))
            history = History(find_folder(engine.name if engine else named(session)), timeout)
            if warning := history.warning(is_live=engine is not None):
                note(warning)
            if resource is OBJECTS:
                load_objects(history, engine)
        with history:
            yield history
    except HistoryError as error:
        raise CommandError(printable(str(error))) from None
    except ValueError as error:
        raise CommandError(printable(str(error)), BAD_USAGE) from None


@contextlib.contextmanager
def connecting(session: str | None) -> Iterator[Admin | None]:
    """The engine of `session`, or of the live one, if it is an embedded engine and is running."""
    from sunglint.engines.embedded import launcher
    from sunglint.engines.embedded.client.admin import Admin
    from sunglint.engines.embedded.registry import SCHEME

    if session is not None and session.startswith(SCHEME):
        engine: Admin | None = Admin(launcher.join_session(session))
    else:
        try:
            engine = Admin.find(name=named(session))
        except (RayError, OSError) as error:
            # It is frozen or ending, and neither spoils its history.
            note(f"The running session did not answer, so this is what it has stored. {error}")
            engine = None
    try:
        yield engine
    finally:
        if engine is not None:
            engine.close()


def named(session: str | None) -> str | None:
    return None if session == "auto" else session


def resource_named(text: str, among: tuple[str, ...] = tuple(RESOURCES)) -> Resource:
    name = text.lower().replace("-", "_").removesuffix("s") + "s"
    if name not in among:
        valid = ", ".join(among).replace("_", "-")
        raise CommandError(f"There is no resource {text!r}. Choose from: {valid}.", BAD_USAGE)
    return RESOURCES[name]


def parse_filter(text: str, resource: Resource) -> query.Filter:
    try:
        return query.parse_filter(text, resource)
    except ValueError as error:
        raise CommandError(str(error), BAD_USAGE) from None


def parse_age(text: str) -> float | None:
    """Seconds, from text such as "90s" or "7d"."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([smhdw])", text.strip())
    return float(match[1]) * _UNITS[match[2]] if match else None


def parse_instant(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    if (age := parse_age(text)) is not None:
        return time.time() - age
    try:
        return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError):
        raise CommandError(
            f"{option} takes an age such as 10m, 2h or 7d, or a time such as 2025-01-31T14:00, "
            f"not {text!r}.",
            BAD_USAGE,
        ) from None
