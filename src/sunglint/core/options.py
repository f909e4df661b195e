"""The one table of options for tasks, actors and methods, and their translation to specs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import Flag
from typing import Any, NamedTuple

from msgspec import structs

from sunglint.core import labels, pickling
from sunglint.core.arguments import check_count, check_type
from sunglint.core.environment import parse_environment
from sunglint.core.labels import Selector
from sunglint.core.resources import check_amount, check_custom, check_gpus, resource_tuple
from sunglint.core.specs import STREAMING, UNLIMITED, Placement, TaskSpec
from sunglint.core.spelling import suggestion
from sunglint.core.strategies import PlacementGroupSchedulingStrategy, check_strategy, with_strategy


class Kind(Flag):
    TASK = 1
    ACTOR = 2
    METHOD = 4


Check = Callable[[Any, str], Any]
"""Takes a value and the option's name; returns the value in its normal form, or raises."""


def _of_type(expected: type) -> Check:
    return lambda value, name: check_type(value, expected, name)


def _at_least(least: int) -> Check:
    def check(value: Any, name: str) -> int:
        if least == UNLIMITED and value == math.inf:
            return UNLIMITED
        return min(check_count(value, name, least), 2**62)

    return check


def _limit(value: Any, name: str) -> int:
    return UNLIMITED if value == UNLIMITED else int(_at_least(1)(value, name))


def _nonempty(value: Any, name: str) -> str:
    if not check_type(value, str, name):
        raise ValueError(f"{name} must not be empty.")
    return str(value)


def _num_returns(value: Any, name: str) -> int:
    if value == "dynamic":
        raise ValueError('num_returns="dynamic" is not supported. Use num_returns="streaming".')
    return STREAMING if value == "streaming" else int(_at_least(0)(value, name))


def _retry_exceptions(value: Any, name: str) -> bytes | None:
    if isinstance(value, bool):
        value = [Exception] if value else []
    if not isinstance(value, list | tuple) or not all(
        isinstance(kind, type) and issubclass(kind, Exception) for kind in value
    ):
        raise TypeError(f"{name} must be a bool or a list of exception classes, not {value!r}.")
    return pickling.dumps(tuple(value)) if value else None


def _fallbacks(value: Any, name: str) -> tuple[Selector, ...]:
    for entry in check_type(value, list, name):
        if not isinstance(entry, Mapping) or set(entry) != {"label_selector"}:
            raise ValueError(
                f'Each entry of {name} must be {{"label_selector": {{...}}}}, not {entry!r}.'
            )
    return tuple(Selector.parse(entry["label_selector"], name) for entry in value)


def _lifetime(value: Any, name: str) -> str:
    if value not in ("detached", "non_detached"):
        raise ValueError(f'{name} must be None, "detached" or "non_detached", not {value!r}.')
    return str(value)


def _concurrency_groups(value: Any, name: str) -> tuple[tuple[str, int], ...]:
    return tuple(
        (_nonempty(group, f"A key of {name}"), _at_least(1)(size, f"{name}[{group!r}]"))
        for group, size in check_type(value, dict, name).items()
    )


def _modules(value: Any, name: str) -> tuple[str, ...]:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a list of module names, not {value!r}.")
    return tuple(_nonempty(module, name) for module in value)


def _accelerator(value: Any, name: str) -> str:
    Selector.parse({labels.ACCELERATOR_TYPE: _nonempty(value, name)}, name)
    return str(value)


class Option(NamedTuple):
    kinds: Kind
    check: Check
    default: Any = None


_PLACED = Kind.TASK | Kind.ACTOR
_CALLED = Kind.TASK | Kind.METHOD

OPTIONS: dict[str, Option] = {
    "name": Option(_PLACED | Kind.METHOD, _nonempty),
    "enable_task_events": Option(_PLACED | Kind.METHOD, _of_type(bool), True),
    "num_cpus": Option(_PLACED, check_amount),
    "num_gpus": Option(_PLACED, check_gpus),
    "memory": Option(_PLACED, check_amount),
    "resources": Option(_PLACED, check_custom),
    "accelerator_type": Option(_PLACED, _accelerator),
    "label_selector": Option(_PLACED, Selector.parse, labels.ANY_NODE),
    "fallback_strategy": Option(_PLACED, _fallbacks, ()),
    "scheduling_strategy": Option(_PLACED, check_strategy),
    "placement_group": Option(_PLACED, lambda value, name: value, "default"),
    "placement_group_bundle_index": Option(_PLACED, _at_least(UNLIMITED), -1),
    "placement_group_capture_child_tasks": Option(_PLACED, _of_type(bool)),
    "runtime_env": Option(_PLACED, parse_environment, parse_environment({})),
    "num_returns": Option(_CALLED, _num_returns),
    "retry_exceptions": Option(_CALLED, _retry_exceptions),
    "_generator_backpressure_num_objects": Option(_CALLED, _limit, UNLIMITED),
    "max_retries": Option(Kind.TASK, _at_least(UNLIMITED), 3),
    "max_calls": Option(Kind.TASK, _at_least(0)),
    "max_task_retries": Option(Kind.ACTOR | Kind.METHOD, _at_least(UNLIMITED), 0),
    "concurrency_group": Option(Kind.METHOD, _nonempty),
    "concurrency_groups": Option(Kind.ACTOR, _concurrency_groups, ()),
    "max_concurrency": Option(Kind.ACTOR, _at_least(1)),
    "max_restarts": Option(Kind.ACTOR, _at_least(UNLIMITED), 0),
    "max_pending_calls": Option(Kind.ACTOR, _limit, UNLIMITED),
    "allow_out_of_order_execution": Option(Kind.ACTOR, _of_type(bool)),
    "lifetime": Option(Kind.ACTOR, _lifetime),
    "namespace": Option(Kind.ACTOR, _nonempty),
    "get_if_exists": Option(Kind.ACTOR, _of_type(bool), False),
    # For Sunglint's own libraries; see the fields of `Environment` and `TaskSpec`.
    "_preload": Option(_PLACED, _modules, ()),
    "_threads": Option(_PLACED, _at_least(0), 0),
    "_within": Option(_PLACED, Selector.parse, labels.ANY_NODE),
    "_spill_above": Option(_CALLED, _at_least(0)),
}

UNSUPPORTED = frozenset(
    {"object_store_memory", "tensor_transport", "enable_tensor_transport", "_labels"}
    | {"_num_objects_per_yield", "_actor_generator_backpressure_num_objects"}
)


class Options(dict[str, Any]):
    """The options that were given, checked. Indexing by any other gives its default."""

    def __missing__(self, name: str) -> Any:
        return OPTIONS[name].default

    def updated(self, kind: Kind, given: Mapping[str, Any]) -> Options:
        """A copy with `given` laid over it. None restores an option's default."""
        merged = Options(self)
        for name, value in given.items():
            option = _find_option(kind, name)
            # As in Ray, placement_group=None means "no group, not even the parent's".
            if value is None and name != "placement_group":
                merged.pop(name, None)
            else:
                merged[name] = option.check(value, name)
        return merged

    def names_resources(self) -> bool:
        return any(name in self for name in ("num_cpus", "num_gpus", "resources", "memory"))

    def call_spec(
        self, function_name: str, name: str, is_generator: bool, **fields: Any
    ) -> TaskSpec:
        """The spec of a function's or method's call; `fields` are those particular to either."""
        num_returns = self.get("num_returns", STREAMING if is_generator else 1)
        if num_returns == STREAMING and not is_generator:
            raise ValueError(f'num_returns="streaming" needs a generator, and {name} is not one.')
        return TaskSpec(
            name=self.get("name", name),
            function_name=function_name,
            num_returns=num_returns,
            retry_exceptions=self["retry_exceptions"],
            backpressure=self["_generator_backpressure_num_objects"],
            record=self["enable_task_events"],
            spill_above=self["_spill_above"],
            **fields,
        )

    def placed(self, default_cpus: float) -> dict[str, Any]:
        """The `placement` and `environment` fields of a task's or constructor's spec."""
        environment = self["runtime_env"]
        if (preload := self["_preload"]) or self["_within"]:
            environment = structs.replace(environment, preload=preload, within=self["_within"])
        if threads := self["_threads"]:
            environment = structs.replace(environment, threads=threads)
        return {"placement": self._placement(default_cpus), "environment": environment}

    def _placement(self, default_cpus: float) -> Placement:
        amounts = {
            "CPU": self.get("num_cpus", default_cpus),
            "GPU": self.get("num_gpus", 0),
            "memory": self.get("memory", 0),
            **self.get("resources", {}),
        }
        selectors = (self["label_selector"], *self["fallback_strategy"])
        if accelerator := self["accelerator_type"]:
            wanted = {labels.ACCELERATOR_TYPE: accelerator}
            selectors = tuple(Selector.parse(wanted | each.to_dict()) for each in selectors)
        strategy = self["scheduling_strategy"]
        group = self["placement_group"]
        if group in ("default", None) and self["placement_group_bundle_index"] != -1:
            raise ValueError("placement_group_bundle_index needs placement_group.")
        if group not in ("default", None) and strategy is not None:
            raise ValueError("Give either placement_group or scheduling_strategy, not both.")
        if group != "default" and strategy is None:
            strategy = PlacementGroupSchedulingStrategy(
                group,
                self["placement_group_bundle_index"],
                self["placement_group_capture_child_tasks"],
            )
        return with_strategy(Placement(resource_tuple(amounts), selectors), strategy)


def _find_option(kind: Kind, name: str) -> Option:
    option = OPTIONS.get(name)
    if option is not None and kind in option.kinds:
        return option
    if name in UNSUPPORTED:
        raise ValueError(f"Sunglint does not support the option {name!r}.")
    valid = [key for key, each in OPTIONS.items() if kind in each.kinds and key[0] != "_"]
    noun = {Kind.TASK: "a task", Kind.ACTOR: "an actor", Kind.METHOD: "an actor method"}[kind]
    raise ValueError(f"{name!r} is not an option of {noun}. {suggestion(name, valid)}")
