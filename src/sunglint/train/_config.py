"""The settings of a run, checked when they are made."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from datetime import datetime
from typing import Any, get_args

from sunglint.core.environment import parse_environment
from sunglint.core.labels import ACCELERATOR_TYPE, Selector
from sunglint.core.resources import check_amounts
from sunglint.core.specs import UNLIMITED, Strategy
from sunglint.core.spelling import suggestion
from sunglint.train._callbacks import UserCallback, check_user_callback
from sunglint.train._files import check_folder_name, local_path


def refuse(owner: str, **arguments: Any) -> None:
    """Raise if any of these arguments, which Ray has and Sunglint lacks, was given."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"Sunglint does not support {owner}({name}=...).")


def check_type(value: Any, expected: type, name: str) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, not {value!r}.")


def _whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if int(value) < least:
        rule = "0 or more, or -1 for no limit" if least == UNLIMITED else f"at least {least}"
        raise ValueError(f"{name} must be {rule}, not {value}.")
    return int(value)


@dataclass
class ScalingConfig:
    """How many workers train, what each one holds, and where they may run.

    A worker holds 1 CPU, or 1 GPU with `use_gpu`, unless `resources_per_worker` says otherwise.
    `label_selector` is one selector for all workers, or a list with one for each rank.
    """

    trainer_resources: InitVar[None] = None
    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    use_tpu: InitVar[bool] = False
    topology: InitVar[None] = None
    elastic_resize_monitor_interval_s: InitVar[None] = None

    def __post_init__(
        self, trainer_resources: None, use_tpu: bool, topology: None, resize_interval: None
    ) -> None:
        refuse(
            "ScalingConfig",
            trainer_resources=trainer_resources,
            use_tpu=use_tpu,
            topology=topology,
            elastic_resize_monitor_interval_s=resize_interval,
        )
        if isinstance(self.num_workers, tuple):
            raise ValueError("Sunglint does not support an elastic num_workers=(min, max).")
        self.num_workers = _whole_number(self.num_workers, "num_workers", 1)
        if self.placement_strategy not in get_args(Strategy):
            hint = suggestion(str(self.placement_strategy).upper(), get_args(Strategy))
            raise ValueError(f"{self.placement_strategy!r} is not a placement strategy. {hint}")
        if self.resources_per_worker is not None:
            amounts = check_amounts(self.resources_per_worker, "resources_per_worker")
            if "GPU" in amounts and bool(amounts["GPU"]) != bool(self.use_gpu):
                raise ValueError(
                    f"resources_per_worker has GPU={amounts['GPU']:g}, "
                    f"which contradicts use_gpu={self.use_gpu}."
                )
        if isinstance(self.label_selector, list) and len(self.label_selector) != self.num_workers:
            raise ValueError(
                f"A list as label_selector needs one selector for each of the {self.num_workers} "
                f"workers, and has {len(self.label_selector)}."
            )
        self._selectors()

    @property
    def total_resources(self) -> dict[str, float]:
        """What all of the workers hold together."""
        return {name: amount * self.num_workers for name, amount in self._resources().items()}

    def _resources(self) -> dict[str, float]:
        given = self.resources_per_worker
        if given is None:
            return {"GPU" if self.use_gpu else "CPU": 1}
        amounts = {"GPU": 1 if self.use_gpu else 0, **given}
        return {name: amount for name, amount in amounts.items() if amount}

    def _selectors(self) -> list[dict[str, str]]:
        given = self.label_selector
        accelerator = {ACCELERATOR_TYPE: self.accelerator_type} if self.accelerator_type else {}
        return [
            accelerator | Selector.parse(each, "label_selector").to_dict()
            for each in (given if isinstance(given, list) else [given] * self.num_workers)
        ]


@dataclass
class FailureConfig:
    """How many times a run restarts from its latest checkpoint; -1 is no limit.

    `max_failures` counts attempts in which a worker raised or died while training.
    `controller_failure_limit` counts those in which one died before training began.
    """

    max_failures: int = 0
    fail_fast: InitVar[None] = None
    controller_failure_limit: int = UNLIMITED
    max_preemption_failures: InitVar[None] = None
    relax_collectives_on_preemption: InitVar[bool] = False
    preemption_grace_s: InitVar[None] = None

    def __post_init__(self, fail_fast: None, preemptions: None, relax: bool, grace: None) -> None:
        refuse(
            "FailureConfig",
            fail_fast=fail_fast,
            max_preemption_failures=preemptions,
            relax_collectives_on_preemption=relax,
            preemption_grace_s=grace,
        )
        self.max_failures = _whole_number(self.max_failures, "max_failures", UNLIMITED)
        self.controller_failure_limit = _whole_number(
            self.controller_failure_limit, "controller_failure_limit", UNLIMITED
        )


@dataclass
class CheckpointConfig:
    """Which checkpoints are kept: the `num_to_keep` best or newest, and always the latest.

    `checkpoint_score_attribute` names a reported metric; "a/b" reaches into a nested dict.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"
    checkpoint_frequency: InitVar[None] = None
    checkpoint_at_end: InitVar[None] = None

    def __post_init__(self, frequency: None, at_end: None) -> None:
        refuse("CheckpointConfig", checkpoint_frequency=frequency, checkpoint_at_end=at_end)
        if self.num_to_keep is not None:
            self.num_to_keep = _whole_number(self.num_to_keep, "num_to_keep", 1)
        if self.checkpoint_score_attribute is not None:
            check_type(self.checkpoint_score_attribute, str, "checkpoint_score_attribute")
        if self.checkpoint_score_order not in ("max", "min"):
            raise ValueError(
                'checkpoint_score_order must be "max" or "min", '
                f"not {self.checkpoint_score_order!r}."
            )


@dataclass(init=False)
class RunConfig:
    """Where a run is stored, and how it meets failures.

    The run's folder is `storage_path/name`. A run whose folder exists resumes from it.
    """

    name: str
    storage_path: str
    failure_config: FailureConfig
    checkpoint_config: CheckpointConfig
    callbacks: list[UserCallback]
    worker_runtime_env: dict[str, Any]

    def __init__(
        self,
        name: str | None = None,
        storage_path: str | os.PathLike[str] | None = None,
        storage_filesystem: None = None,
        failure_config: FailureConfig | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        callbacks: list[UserCallback] | None = None,
        worker_runtime_env: Mapping[str, Any] | None = None,
        **unsupported: None,
    ) -> None:
        for argument in unsupported.keys() - _RAYS_OWN_RUN_ARGUMENTS:
            hint = suggestion(argument, self.__dataclass_fields__)
            raise TypeError(f"RunConfig() has no argument {argument!r}. {hint}")
        refuse("RunConfig", storage_filesystem=storage_filesystem, **unsupported)
        # With whole seconds, a run would resume an unrelated one that began just before it.
        self.name = name or f"ray_train_run-{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
        check_folder_name(self.name, "name")
        self.storage_path = local_path(storage_path or "~/ray_results", "storage_path")
        self.failure_config = failure_config or FailureConfig()
        check_type(self.failure_config, FailureConfig, "failure_config")
        self.checkpoint_config = checkpoint_config or CheckpointConfig()
        check_type(self.checkpoint_config, CheckpointConfig, "checkpoint_config")
        self.callbacks = callbacks or []
        check_type(self.callbacks, list, "callbacks")
        for callback in self.callbacks:
            check_user_callback(callback)
        parse_environment(worker_runtime_env or {}, "worker_runtime_env")
        self.worker_runtime_env = dict(worker_runtime_env or {})


_RAYS_OWN_RUN_ARGUMENTS = frozenset(
    {"logging_config", "health_config", "sync_config", "verbose", "stop"}
    | {"progress_reporter", "log_to_file"}
)
