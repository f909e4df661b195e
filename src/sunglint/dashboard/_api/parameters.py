"""A route's keyword parameters, read from a request and checked against their annotations."""

from __future__ import annotations

import inspect
import math
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

Limit = Annotated[int, Meta(ge=1, le=1000)]
Offset = Annotated[int, Meta(ge=0, le=2**53)]
Instant = Annotated[float, Meta(ge=0, le=2**53)]
"""Unix milliseconds."""


class ApiError(Exception):
    """A request that is refused, with a status and the reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def checked(function: Callable[..., Any], given: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The keyword arguments of `function`. A parameter that is a list may be given many times."""
    declared = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    texts: defaultdict[str, list[str]] = defaultdict(list)
    for name, text in given:
        if name not in declared:
            valid = f"Choose from: {', '.join(declared)}." if declared else "This route takes none."
            raise ApiError(400, f"There is no parameter {name!r}. {valid}")
        texts[name].append(text)
    for name, parameter in declared.items():
        if parameter.default is parameter.empty and name not in texts:
            raise ApiError(400, f"The parameter {name} is missing.")
    types = typing.get_type_hints(function, include_extras=True)
    return {name: _converted(name, values, types[name]) for name, values in texts.items()}


def in_seconds(since_ms: float | None, until_ms: float | None) -> tuple[float | None, float | None]:
    if since_ms is not None and until_ms is not None and since_ms > until_ms:
        raise ApiError(400, "since_ms is later than until_ms.")
    return since_ms and since_ms / 1000, until_ms and until_ms / 1000


def next_offset(total: int, limit: int, offset: int) -> int | None:
    return offset + limit if offset + limit < total else None


def _converted(name: str, texts: list[str], annotation: Any) -> Any:
    is_list = isinstance(msgspec.inspect.type_info(annotation), msgspec.inspect.CollectionType)
    if len(texts) > 1 and not is_list:
        raise ApiError(400, f"The parameter {name} is given {len(texts)} times.")
    try:
        value = msgspec.convert(texts if is_list else texts[0], annotation, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"{name} cannot be {texts[-1]!r}. {error}.") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ApiError(400, f"{name} must be a finite number, not {texts[0]!r}.")
    return value
