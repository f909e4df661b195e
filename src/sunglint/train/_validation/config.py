"""The settings of validation, checked when they are made."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from sunglint.core.arguments import check_type
from sunglint.core.options import Kind, Options
from sunglint.core.resources import check_amount
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._storage.index import ValidationRequest

_MOST_KWARGS_BYTES = 65_536


class ValidationFn(Protocol):
    """Measures a stored checkpoint, and returns a dict of metrics."""

    def __call__(self, checkpoint: Checkpoint, **kwargs: Any) -> dict[str, Any]: ...


@dataclass
class ValidationTaskConfig:
    """The function's keyword arguments, and how long it may take, its wait for resources included.

    One that is given to `report()` is laid over the trainer's. It is stored with the checkpoint,
    so its `fn_kwargs` must be values that JSON holds.
    """

    fn_kwargs: dict[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.fn_kwargs is None:
            self.fn_kwargs = {}
        check_type(self.fn_kwargs, dict, "fn_kwargs")
        for name in self.fn_kwargs:
            check_type(name, str, "A key of fn_kwargs")
        if self.timeout_s is not None and not check_amount(self.timeout_s, "timeout_s"):
            raise ValueError("timeout_s must be more than 0, or None.")


class ValidationConfig:
    """Runs `fn(checkpoint, **fn_kwargs)` as a task, for each `report(..., validation=)`.

    `ray_remote_kwargs` are the task's options. Their `label_selector` also binds every task, actor,
    dataset and trainer that `fn` starts.
    """

    def __init__(
        self,
        fn: ValidationFn,
        task_config: ValidationTaskConfig | None = None,
        ray_remote_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function that takes a checkpoint, not {fn!r}.")
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise TypeError("fn must be a plain function: no `async`, no `yield`.")
        self.fn = fn
        self.task_config = ValidationTaskConfig() if task_config is None else task_config
        check_type(self.task_config, ValidationTaskConfig, "task_config")
        given = {} if ray_remote_kwargs is None else ray_remote_kwargs
        check_type(given, Mapping, "ray_remote_kwargs")
        self.ray_remote_kwargs = dict(given)
        if Options().updated(Kind.TASK, given).get("num_returns", 1) != 1:
            raise ValueError("ray_remote_kwargs cannot set num_returns: fn returns one dict.")


def request_from(validation: bool | ValidationTaskConfig) -> ValidationRequest:
    """What `report(validation=)` asks for, as a resumed run would read it."""
    if validation is True:
        return ValidationRequest()
    if not isinstance(validation, ValidationTaskConfig):
        raise TypeError(f"validation must be a bool or a ValidationTaskConfig, not {validation!r}.")
    advice = "Give large or other values to ValidationConfig(task_config=...)."
    try:
        text = json.dumps(validation.fn_kwargs or {})
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"A report's fn_kwargs are stored with its checkpoint, as JSON. {error}. {advice}"
        ) from None
    if len(text) > _MOST_KWARGS_BYTES:
        raise ValueError(
            f"A report's fn_kwargs may take {_MOST_KWARGS_BYTES} bytes as JSON, and these take "
            f"{len(text)}. {advice}"
        )
    timeout_s = validation.timeout_s
    return ValidationRequest(json.loads(text), None if timeout_s is None else float(timeout_s))
