"""The one table of a deployment's options, and the checks that Serve's other settings share."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sunglint.core.options import Check, Kind, Options
from sunglint.core.resources import check_amount
from sunglint.core.spelling import suggestion

_ACTOR_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("label_selector", "fallback_strategy", "runtime_env"),
)

# Ray's options that are not built, with the values that ask for nothing.
_UNSUPPORTED: dict[str, Any] = {"max_queued_requests": -1} | dict.fromkeys(
    (
        *("autoscaling_config", "backpressure_config", "request_router_config", "version"),
        *("max_constructor_retry_count", "rolling_update_percentage", "max_surge_percent"),
        *("placement_group_bundles", "placement_group_strategy", "max_replicas_per_node"),
        *("placement_group_bundle_label_selector", "gang_scheduling_config", "deployment_actors"),
    )
)


def refuse_others(
    given: Mapping[str, Any], owner: str, valid: Collection[str], unsupported: Mapping[str, Any]
) -> None:
    """Raise for any name outside `valid`, unless it is one of Ray's that asks for nothing."""
    for name, value in given.items():
        if name in unsupported:
            if value is not None and value != unsupported[name]:
                raise ValueError(f"Sunglint does not support {name!r} in {owner}.")
        elif name not in valid:
            raise TypeError(f"{name!r} is not an option of {owner}. {suggestion(str(name), valid)}")


def check_name(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not value:
        raise ValueError(f"{name} must not be empty.")
    return value


def check_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return int(value)


def check_logging(value: Any, name: str) -> Any:
    if value is not None and value not in ({}, {"enable_access_log": False}):
        raise ValueError(
            f"Sunglint does not support {name}={value!r}. It writes no access log, and accepts "
            'only {"enable_access_log": False}.'
        )
    return value


def check_route_prefix(value: Any) -> str | None:
    if value is None:
        return None
    prefix = check_name(value, "route_prefix")
    if not prefix.startswith("/") or (prefix != "/" and prefix.endswith("/")):
        raise ValueError(f'route_prefix must start with "/" and not end with it, unlike {value!r}.')
    if "{" in prefix or "}" in prefix:
        raise ValueError(f"route_prefix cannot hold wildcards, as {value!r} does.")
    return prefix


def _num_replicas(value: Any, name: str) -> int:
    if value == "auto":
        raise ValueError('Sunglint does not support num_replicas="auto". Give a number.')
    return check_count(value, name)


def _period(value: Any, name: str) -> float:
    if (seconds := check_amount(value, name)) == 0:
        raise ValueError(f"{name} must be more than 0.")
    return seconds


def _actor_options(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {value!r}.")
    for key in value:
        if key not in _ACTOR_OPTIONS:
            raise ValueError(f"{name} cannot hold {key!r}. {suggestion(str(key), _ACTOR_OPTIONS)}")
    Options().updated(Kind.ACTOR, value)
    return {"num_cpus": 1} | {key: each for key, each in value.items() if each is not None}


class Option(NamedTuple):
    check: Check
    default: Any = None


OPTIONS: dict[str, Option] = {
    "name": Option(check_name),
    "num_replicas": Option(_num_replicas, 1),
    "max_ongoing_requests": Option(check_count, 5),
    "ray_actor_options": Option(_actor_options, {"num_cpus": 1}),
    "user_config": Option(lambda value, name: value),
    "health_check_period_s": Option(_period, 10.0),
    "health_check_timeout_s": Option(_period, 30.0),
    "graceful_shutdown_timeout_s": Option(check_amount, 20.0),
    # No effect: a stopping replica is told of its last request's end, and does not look for it.
    "graceful_shutdown_wait_loop_s": Option(check_amount, 2.0),
    "logging_config": Option(check_logging),
}

DEFAULTS = {name: option.default for name, option in OPTIONS.items()}


def updated(options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with `given` checked and laid over it. None restores an option's default."""
    if "route_prefix" in given:
        raise ValueError("route_prefix belongs to an application. Pass it to serve.run().")
    refuse_others(given, "a deployment", OPTIONS, _UNSUPPORTED)
    return dict(options) | {
        name: DEFAULTS[name] if value is None else OPTIONS[name].check(value, name)
        for name, value in given.items()
        if name in OPTIONS
    }
