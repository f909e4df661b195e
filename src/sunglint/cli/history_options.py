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
from sunglint.cli.output import Format, printable
from sunglint.history.query import Filter
from sunglint.history.resources import OBJECTS, RESOURCES, Resource

if TYPE_CHECKING:
    from sunglint.history.reader import History

SessionOption = Annotated[
    str | None,
    typer.Option(
        "--session",
        "--address",
        "-s",
        help="A session's name, or its folder. By default the live session, else the last one.",
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False)]
TimeoutOption = Annotated[float, typer.Option(min=0.001, help="The most seconds to take.")]

_FILTER = re.compile(r"\s*(\w+)\s*(!=|<=|>=|\*=|=|<|>|[^\w\s]+)(.*)", re.DOTALL)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@contextlib.contextmanager
def reading(
    session: str | None, timeout: float, resource: Resource | None = None
) -> Iterator[History]:
    from sunglint.util.state._access import load_objects, open_history
    from sunglint.util.state.exception import RayStateApiException

    try:
        with open_history(session, None, timeout) as history:
            if resource is OBJECTS:
                load_objects(history)
            yield history
    except RayStateApiException as error:
        raise CommandError(printable(str(error))) from None
    except ValueError as error:
        raise CommandError(printable(str(error)), BAD_USAGE) from None


def resource_named(text: str, among: tuple[str, ...] = tuple(RESOURCES)) -> Resource:
    name = text.lower().replace("-", "_").removesuffix("s") + "s"
    if name not in among:
        valid = ", ".join(among).replace("_", "-")
        raise CommandError(f"There is no resource {text!r}. Choose from: {valid}.", BAD_USAGE)
    return RESOURCES[name]


def parse_filter(text: str) -> Filter:
    if not (match := _FILTER.fullmatch(text)):
        raise CommandError(
            f"A filter is a column, an operator and a value, such as state=FAILED, not {text!r}. "
            "The operators are =, !=, *= (contains), <, <=, > and >=.",
            BAD_USAGE,
        )
    column, operator, value = match.groups()
    return column, operator, value.strip()


def parse_age(text: str) -> float | None:
    """Seconds, from text such as "90s" or "7d"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.strip())
    return float(match[1]) * _UNITS[match[2]] if match else None


def parse_instant(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    if (age := parse_age(text)) is not None:
        return time.time() - age
    try:
        return datetime.datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except ValueError:
        raise CommandError(
            f"{option} takes an age such as 10m, 2h or 7d, or a time such as 2025-01-31T14:00, "
            f"not {text!r}.",
            BAD_USAGE,
        ) from None
