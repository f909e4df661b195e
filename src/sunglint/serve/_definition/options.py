"""The one table of a deployment's options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sunglint.core.arguments import check_count, check_int
from sunglint.core.options import Check, Kind, Options
from sunglint.core.resources import check_amount
from sunglint.core.spelling import suggestion
from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._definition.checks import (
    check_mapping,
    check_name,
    check_period,
    int_between,
    refuse_others,
)
from sunglint.serve._definition.settings import BackpressureConfig, LoggingConfig

_ACTOR_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type"),
    *("label_selector", "fallback_strategy", "runtime_env"),
)

_UNSUPPORTED = dict.fromkeys(
    (
        *("request_router_config", "gang_scheduling_config", "deployment_actors", "version"),
        *("placement_group_bundles", "placement_group_strategy"),
        *("placement_group_bundle_label_selector", "placement_group_fallback_strategy"),
    )
)


def _num_replicas(value: Any, name: str) -> int:
    if isinstance(value, str):
        raise TypeError(f'{name} must be an int or "auto", not {value!r}.')
    return check_count(value, name)


def _queue_limit(value: Any, name: str) -> int:
    if check_int(value, name) < 1 and value != -1:
        raise ValueError(f"{name} must be at least 1, or -1 for no limit, not {value}.")
    return int(value)


def _fraction(value: Any, name: str) -> float:
    if not 0 < check_amount(value, name) <= 1:
        raise ValueError(f"{name} is a fraction, more than 0 and at most 1, unlike {value}.")
    return float(value)


def _actor_options(value: Any, name: str) -> dict[str, Any]:
    for key in check_mapping(value, name):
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
    "autoscaling_config": Option(AutoscalingConfig._of),
    "max_ongoing_requests": Option(check_count, 5),
    "max_queued_requests": Option(_queue_limit, -1),
    "backpressure_config": Option(BackpressureConfig._parse, BackpressureConfig()),
    "ray_actor_options": Option(_actor_options, {"num_cpus": 1}),
    "max_replicas_per_node": Option(check_count),
    "user_config": Option(lambda value, name: value),
    "logging_config": Option(LoggingConfig._parse),
    "health_check_period_s": Option(check_period, 10.0),
    "health_check_timeout_s": Option(check_period, 30.0),
    "graceful_shutdown_timeout_s": Option(check_amount, 20.0),
    # No effect: a stopping replica is told of its last request's end, and does not look for it.
    "graceful_shutdown_wait_loop_s": Option(check_amount, 2.0),
    "max_constructor_retry_count": Option(check_count),
    "rolling_update_percentage": Option(_fraction),
    "max_surge_percent": Option(int_between(0, 100)),
}


def updated(options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `options` that are set, with `given` checked and laid over them. None unsets one."""
    if "route_prefix" in given:
        raise ValueError("route_prefix belongs to an application. Pass it to serve.run().")
    refuse_others(given, "a deployment", OPTIONS, _UNSUPPORTED)
    merged = dict(options)
    for name, value in (dict(given) | _sizing(options, given)).items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = OPTIONS[name].check(value, name)
    return merged


def _sizing(options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A size is either fixed or autoscaled, and the later word on that replaces the earlier."""
    count, config = given.get("num_replicas"), given.get("autoscaling_config")
    if count == "auto":
        config = given.get("autoscaling_config", options.get("autoscaling_config"))
        defaults = AutoscalingConfig.default().model_dump(exclude_unset=True)
        config = AutoscalingConfig._of({} if config is None else config, **defaults)
    elif count is not None and config is not None:
        _num_replicas(count, "num_replicas")
        raise ValueError(
            f"num_replicas={count} fixes the size that autoscaling_config would vary. "
            'Leave one out, or say num_replicas="auto".'
        )
    if config is not None:
        return {"num_replicas": None, "autoscaling_config": config}
    return {} if count is None else {"autoscaling_config": None}
