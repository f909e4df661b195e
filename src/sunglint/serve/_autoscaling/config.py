"""The settings of a deployment's autoscaler, which remember what the user set."""

from __future__ import annotations

import contextlib
import json
import numbers
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

import cloudpickle

from sunglint.core.arguments import check_count
from sunglint.core.resources import check_amount
from sunglint.serve._autoscaling.context import AutoscalingContext
from sunglint.serve._definition.checks import check_period, refuse_others

__all__ = ["AggregationFunction", "AutoscalingConfig", "AutoscalingContext", "AutoscalingPolicy"]

_RAY_RULE_NAMES = {
    f"{package}.serve.autoscaling_policy.{function}"
    for package in ("ray", "sunglint")
    for function in ("default_autoscaling_policy", "replica_queue_length_autoscaling_policy")
}


class AggregationFunction(str, Enum):
    """How the load within `look_back_period_s` becomes one number."""

    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@dataclass(init=False)
class AutoscalingPolicy:
    """A function that sizes deployments, or a class of such, or the import path of either.

    With no function it stands for Sunglint's own rule.
    """

    policy_function: str | None
    policy_kwargs: dict[str, Any]
    _pickled: bytes | None = field(repr=False, compare=False)
    _sent: bool = field(default=False, repr=False, compare=False)

    def __init__(
        self,
        /,
        *,
        policy_function: str | Callable[..., Any] | None = None,
        policy_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        refuse_others(others, "an autoscaling policy", ("policy_function", "policy_kwargs"), {})
        self._pickled = None
        if callable(policy_function):
            named = (
                policy_function if hasattr(policy_function, "__name__") else type(policy_function)
            )
            self.policy_function = f"{named.__module__}.{named.__name__}"
            if not self._is_ray_rule():
                self._pickled = _pickled_by_value(policy_function)
        elif policy_function is None or (isinstance(policy_function, str) and policy_function):
            self.policy_function = policy_function
        else:
            raise TypeError(
                "policy_function must be a function, a class or a path such as "
                f'"module:function", not {policy_function!r}.'
            )
        if not isinstance(policy_kwargs, Mapping | None):
            raise TypeError(f"policy_kwargs must be a dict, not {policy_kwargs!r}.")
        self.policy_kwargs = dict(policy_kwargs or {})
        try:
            json.dumps(self.policy_kwargs)
        except (TypeError, ValueError) as error:
            raise ValueError(f"policy_kwargs must hold only what JSON can: {error}.") from None

    @classmethod
    def _of(cls, value: Any, name: str = "policy") -> AutoscalingPolicy:
        """The policy itself, or one made from a dict. An error calls the value `name`."""
        if isinstance(value, AutoscalingPolicy):
            return value
        if isinstance(value, Mapping):
            return cls(**{str(key): each for key, each in value.items()})
        raise TypeError(
            f'{name} must be an AutoscalingPolicy or a dict such as {{"policy_function": ...}}, '
            f"not {value!r}."
        )

    def is_default_policy_function(self) -> bool:
        """Whether no policy is named, so that Sunglint's own rule applies."""
        return self.policy_function is None

    def _is_ray_rule(self) -> bool:
        """Whether it names Ray's default policy, which Sunglint follows without Ray."""
        return (self.policy_function or "").replace(":", ".") in _RAY_RULE_NAMES

    def _is_custom(self) -> bool:
        """Whether it is the user's code, which runs in a process of its own."""
        return not self.is_default_policy_function() and not self._is_ray_rule()

    def get_policy(self) -> Callable[..., Any]:
        """The function or class itself. This may run the user's code."""
        policy: Callable[..., Any]
        if self._pickled is not None:
            policy = cloudpickle.loads(self._pickled)
        elif self.policy_function is not None and self._is_custom():
            policy = pkgutil.resolve_name(self.policy_function)
        else:
            from sunglint.serve.autoscaling_policy import default_autoscaling_policy

            policy = default_autoscaling_policy
        if not callable(policy):
            raise TypeError(f"The policy {self.policy_function!r} is not a function or a class.")
        return policy

    def model_dump(self) -> dict[str, Any]:
        """The policy as a config file would give it: by name, with its arguments."""
        return {"policy_function": self.policy_function, "policy_kwargs": dict(self.policy_kwargs)}

    def __getstate__(self) -> dict[str, Any]:
        # The receiver may lack the module. If this process lacks it, the receiver gets to try,
        # but only when it runs the policy: the controller must not import the user's code.
        if self._pickled is None and self._is_custom() and not self._sent:
            with contextlib.suppress(ImportError, AttributeError):
                self._pickled = _pickled_by_value(self.get_policy())
        return vars(self) | {"_sent": True}


def _pickled_by_value(policy: Callable[..., Any]) -> bytes:
    module = sys.modules.get(getattr(policy, "__module__", ""))
    with contextlib.ExitStack() as undo:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(policy))


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise TypeError(f"{name} must be an int, not {value!r}.")
    return int(check_amount(value, name))


def _aggregation(value: Any, name: str) -> AggregationFunction:
    try:
        return AggregationFunction(value.lower())
    except (AttributeError, ValueError):
        raise ValueError(f'{name} must be "mean", "max" or "min", not {value!r}.') from None


def _option(check: Callable[[Any, str], Any], default: Any = None) -> Any:
    return field(default_factory=lambda: default, metadata={"check": check})


@dataclass(init=False, repr=False)
class AutoscalingConfig:
    """How a deployment's size follows its load.

    A setting that was not given reads as Ray's default, but is absent from `model_fields_set`,
    which leaves it to the rule. None is the same as not given.
    """

    min_replicas: int = _option(_count, 1)
    initial_replicas: int | None = _option(_count)
    max_replicas: int = _option(lambda value, name: check_count(_count(value, name), name), 1)
    target_ongoing_requests: float = _option(check_period, 2.0)
    metrics_interval_s: float = _option(check_period, 10.0)
    look_back_period_s: float = _option(check_period, 30.0)
    smoothing_factor: float = _option(check_period, 1.0)
    upscale_smoothing_factor: float | None = _option(check_period)
    downscale_smoothing_factor: float | None = _option(check_period)
    upscaling_factor: float | None = _option(check_period)
    downscaling_factor: float | None = _option(check_period)
    downscale_delay_s: float = _option(check_amount, 600.0)
    downscale_to_zero_delay_s: float | None = _option(check_amount)
    upscale_delay_s: float = _option(check_amount, 30.0)
    aggregation_function: AggregationFunction = _option(_aggregation, AggregationFunction.MEAN)  # noqa: RUF009
    policy: AutoscalingPolicy = _option(AutoscalingPolicy._of, AutoscalingPolicy())  # noqa: RUF009
    model_fields_set: frozenset[str] = frozenset()

    def __init__(self, /, **settings: Any) -> None:
        refuse_others(settings, "autoscaling_config", _OPTIONS, {})
        for name in _OPTIONS:
            setattr(self, name, settings.get(name))
        low, first, high = self.min_replicas, self.initial_replicas, self.max_replicas
        if high < low:
            raise ValueError(f"max_replicas ({high}) must be at least min_replicas ({low}).")
        if first is not None and not low <= first <= high:
            raise ValueError(
                f"initial_replicas ({first}) must be from min_replicas ({low}) "
                f"to max_replicas ({high})."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_others({name: value}, "autoscaling_config", _OPTIONS, {})
        option, given = _OPTIONS[name], self.model_fields_set - {name}
        if value is None:
            value = option.default_factory()
        else:
            value, given = option.metadata["check"](value, name), given | {name}
        vars(self).update({name: value, "model_fields_set": given})

    def __repr__(self) -> str:
        given = (f"{name}={getattr(self, name)!r}" for name in self._given())
        return f"AutoscalingConfig({', '.join(given)})"

    @classmethod
    def default(cls) -> AutoscalingConfig:
        """What `num_replicas="auto"` starts from."""
        return cls(min_replicas=1, max_replicas=100)

    @classmethod
    def _of(
        cls, value: Any, name: str = "autoscaling_config", **defaults: Any
    ) -> AutoscalingConfig:
        """A checked copy of a config or a dict, with `defaults` for what it does not set."""
        if isinstance(value, AutoscalingConfig):
            value = value._given()
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict or an AutoscalingConfig, not {value!r}.")
        return cls(**(defaults | {str(key): each for key, each in value.items()}))

    def model_dump(self, *, exclude_unset: bool = False) -> dict[str, Any]:
        """The settings as plain data."""
        plain = {name: getattr(self, name) for name in _OPTIONS} | {
            "aggregation_function": self.aggregation_function.value,
            "policy": self.policy.model_dump(),
        }
        return {name: plain[name] for name in (self._given() if exclude_unset else _OPTIONS)}

    def get_upscaling_factor(self) -> float:
        """The factor in force for a step up, under whichever of its names it was set."""
        return self.upscaling_factor or self.upscale_smoothing_factor or self.smoothing_factor

    def get_downscaling_factor(self) -> float:
        """The factor in force for a step down, under whichever of its names it was set."""
        return self.downscaling_factor or self.downscale_smoothing_factor or self.smoothing_factor

    def get_target_ongoing_requests(self) -> float:
        """The same as the attribute `target_ongoing_requests`."""
        return self.target_ongoing_requests

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS if name in self.model_fields_set}


_OPTIONS: dict[str, Any] = {each.name: each for each in fields(AutoscalingConfig) if each.metadata}


def first_size(config: AutoscalingConfig) -> int:
    return config.min_replicas if config.initial_replicas is None else config.initial_replicas


def bounded(count: int, config: AutoscalingConfig) -> int:
    return max(config.min_replicas, min(config.max_replicas, count))
