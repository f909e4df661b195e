"""The checks that Serve's options and settings share. Each returns the value in its normal form."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from sunglint.core.arguments import check_int
from sunglint.core.options import Check
from sunglint.core.resources import check_amount
from sunglint.core.spelling import suggestion

_RENAMED = {
    "location": "proxy_location, beside http_options",
    "max_concurrent_queries": "max_ongoing_requests",
    "target_num_ongoing_requests_per_replica": "target_ongoing_requests",
}
"""Names from earlier releases of Ray, too unlike today's for `suggestion`."""


def refuse_others(
    given: Mapping[str, Any], owner: str, valid: Collection[str], unsupported: Mapping[str, Any]
) -> None:
    """Raise for any name outside `valid`, unless it is one of Ray's that asks for nothing."""
    for name, value in given.items():
        today = f"It is now {_RENAMED[name]}." if name in _RENAMED else ""
        if name in unsupported:
            if value is not None and value != unsupported[name]:
                raise ValueError(f"Sunglint does not support {name!r} in {owner}. {today}".strip())
        elif name not in valid:
            hint = today or suggestion(str(name), valid)
            raise TypeError(f"{name!r} is not an option of {owner}. {hint}")


def check_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    return value


def check_name(value: Any, name: str) -> str:
    if not check_text(value, name):
        raise ValueError(f"{name} must not be empty.")
    return str(value)


def check_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}.")
    return value


def check_mapping(value: Any, name: str) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {value!r}.")
    return dict(value)


def int_between(least: int, most: int) -> Check:
    def check(value: Any, name: str) -> int:
        if not least <= check_int(value, name) <= most:
            raise ValueError(f"{name} must be from {least} to {most}, not {value}.")
        return int(value)

    return check


def one_of(*choices: str) -> Check:
    def check(value: Any, name: str) -> str:
        if value not in choices:
            raise ValueError(f"There is no {name} {value!r}. {suggestion(str(value), choices)}")
        return choices[choices.index(value)]

    return check


def check_period(value: Any, name: str) -> float:
    if (seconds := check_amount(value, name)) == 0:
        raise ValueError(f"{name} must be more than 0.")
    return seconds


def check_route_prefix(value: Any, name: str = "route_prefix") -> str | None:
    if value is None:
        return None
    prefix = check_name(value, name)
    if not prefix.startswith("/") or (prefix != "/" and prefix.endswith("/")):
        raise ValueError(f'{name} must start with "/" and not end with it, unlike {value!r}.')
    if "{" in prefix or "}" in prefix:
        raise ValueError(f"{name} cannot hold wildcards, as {value!r} does.")
    return prefix
