"""What an operator runs on: tasks or a pool of actors, and the resources of each."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sunglint.core.options import Kind, Options
from sunglint.data._arguments import optional_number, refuse, whole_number

logger = logging.getLogger("sunglint.data")

_DEFAULT_RETRIES = 3
_PASSED_ON = frozenset(
    {"num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "runtime_env"}
    | {"label_selector", "fallback_strategy", "scheduling_strategy", "max_calls"}
    | {"max_concurrency"}
)


@dataclass
class TaskPoolStrategy:
    """Run a function on tasks, at most `size` at a time."""

    size: int | None = None

    def __post_init__(self) -> None:
        optional_number(self.size, "size")


class ActorPoolStrategy:
    """Run a class on a pool of actors: `size` of them, or from `min_size` up to `max_size`.

    The pool grows while work waits for it, and gives up actors that stay idle. An actor works on
    `max_concurrent_calls_per_actor` inputs at once, but only one thread is in the class's code at
    a time unless `enable_true_multi_threading` is set.
    """

    def __init__(
        self,
        *,
        size: int | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        initial_size: int | None = None,
        max_tasks_in_flight_per_actor: int | None = None,
        max_num_output_bytes_per_actor: int | None = None,
        max_num_outputs_per_actor: int | None = None,
        max_input_bytes_per_actor: int | None = None,
        max_concurrent_calls_per_actor: int | None = None,
        enable_true_multi_threading: bool | None = None,
    ) -> None:
        if size is not None:
            if (min_size, max_size, initial_size) != (None, None, None):
                raise ValueError("Give either size, or min_size, max_size and initial_size.")
            min_size = max_size = whole_number(size, "size")
        self.min_size = optional_number(min_size, "min_size") or 1
        self.max_size: float = (
            math.inf
            if max_size in (None, math.inf)
            else whole_number(max_size, "max_size", self.min_size)
        )
        self.initial_size = (
            optional_number(initial_size, "initial_size", self.min_size) or self.min_size
        )
        if self.initial_size > self.max_size:
            raise ValueError(f"initial_size is {initial_size}, above max_size of {max_size}.")
        self.max_tasks_in_flight_per_actor = optional_number(
            max_tasks_in_flight_per_actor, "max_tasks_in_flight_per_actor"
        )
        self.max_num_output_bytes_per_actor = optional_number(
            max_num_output_bytes_per_actor, "max_num_output_bytes_per_actor"
        )
        self.max_num_outputs_per_actor = optional_number(
            max_num_outputs_per_actor, "max_num_outputs_per_actor"
        )
        self.max_input_bytes_per_actor = optional_number(
            max_input_bytes_per_actor, "max_input_bytes_per_actor"
        )
        self.max_concurrent_calls_per_actor = optional_number(
            max_concurrent_calls_per_actor, "max_concurrent_calls_per_actor"
        )
        self.enable_true_multi_threading = bool(enable_true_multi_threading)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorPoolStrategy) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"ActorPoolStrategy(min_size={self.min_size}, max_size={self.max_size})"


Compute = TaskPoolStrategy | ActorPoolStrategy


def choose_compute(is_class: bool, compute: Any, concurrency: Any) -> Compute:
    if compute is not None:
        if not isinstance(compute, Compute):
            raise ValueError(
                f"compute must be a TaskPoolStrategy or an ActorPoolStrategy, not {compute!r}."
            )
        if is_class and isinstance(compute, TaskPoolStrategy):
            raise ValueError("A class runs on actors. Pass compute=ActorPoolStrategy(...).")
        if not is_class and isinstance(compute, ActorPoolStrategy):
            raise ValueError("An ActorPoolStrategy needs a class, and fn is a function.")
        if concurrency is not None:
            logger.warning("concurrency=%r has no effect, since compute is given.", concurrency)
        return compute
    if isinstance(concurrency, tuple):
        if not is_class:
            raise ValueError("concurrency may be a tuple only when fn is a class. Pass an int.")
        if len(concurrency) not in (2, 3):
            raise ValueError(
                f"concurrency must be (min, max) or (min, max, initial), not {concurrency}."
            )
        low, high, initial = (*concurrency, None)[:3]
        return ActorPoolStrategy(min_size=low, max_size=high, initial_size=initial)
    size = optional_number(concurrency, "concurrency")
    return ActorPoolStrategy(size=size) if is_class else TaskPoolStrategy(size)


@dataclass(frozen=True)
class Request:
    """The remote options that an operator asks for, before the dataset's placement is added."""

    options: Mapping[str, Any] = field(default_factory=dict)
    retries: int = _DEFAULT_RETRIES
    """How often one input is tried again after its worker has died."""
    retry_on: bool | tuple[type[BaseException], ...] = False
    """Which errors of the user's function are tried again too."""
    more_options: Callable[[], Mapping[str, Any]] | None = None
    """Called for each task or actor, to give options that replace the others."""

    @classmethod
    def parse(
        cls, call: str, compute: Compute, extra: Mapping[str, Any] | None, **named: Any
    ) -> Request:
        given = {name: value for name, value in (extra or {}).items() if value is not None}
        given |= {name: value for name, value in named.items() if value is not None}
        on_actors = isinstance(compute, ActorPoolStrategy)
        more_options = given.pop("ray_remote_args_fn", None)
        if more_options is not None and not callable(more_options):
            raise TypeError(f"ray_remote_args_fn must be a function, not {more_options!r}.")
        retry_on = given.pop("retry_exceptions", False)
        Options().updated(Kind.TASK, {"retry_exceptions": retry_on})
        Options().updated(Kind.ACTOR if on_actors else Kind.TASK, given)
        retries = given.pop("max_task_retries" if on_actors else "max_retries", _DEFAULT_RETRIES)
        given.pop("max_restarts", None)  # A pool replaces its dead actors anyway.
        refuse(call, **{name: given.pop(name) for name in sorted(given.keys() - _PASSED_ON)})
        if given.get("num_cpus") == 1 and not given.get("num_gpus"):
            # The default, which must compare equal to it for operators to fuse.
            del given["num_cpus"]
        retries = 2**62 if retries in (-1, math.inf) else retries
        retry_on = retry_on if isinstance(retry_on, bool) else tuple(retry_on)
        return cls(given, retries, retry_on, more_options)

    def renewed(self, operator: str) -> Request:
        """With the options that `more_options` gives this time."""
        if self.more_options is None:
            return self
        more = dict(self.more_options())
        refuse(f"{operator}'s ray_remote_args_fn", **{k: more[k] for k in more.keys() - _PASSED_ON})
        return Request({**self.options, **more}, self.retries, self.retry_on)

    @property
    def cpus(self) -> float:
        return float(self.options.get("num_cpus", 0 if self.options.get("num_gpus") else 1))

    @property
    def amounts(self) -> dict[str, float]:
        """What one task or actor holds, without zeros."""
        amounts = {
            "CPU": self.cpus,
            "GPU": self.options.get("num_gpus", 0),
            "memory": self.options.get("memory", 0),
            **self.options.get("resources", {}),
        }
        return {name: amount for name, amount in amounts.items() if amount}
