"""The settings of a run, checked when they are made."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from typing import Any, get_args

from sunglint.core.arguments import check_count, check_type
from sunglint.core.environment import parse_environment
from sunglint.core.labels import ACCELERATOR_TYPE, Selector
from sunglint.core.resources import check_amount, check_amounts
from sunglint.core.specs import UNLIMITED, Strategy
from sunglint.core.spelling import suggestion
from sunglint.core.storage.local_files import check_folder_name
from sunglint.train._hooks.manager import check_callback
from sunglint.train._storage.layout import Storage, check_storage_path
from sunglint.train.callback import RayTrainCallback

_MOST_WORKERS = 1_000_000


def refuse(owner: str, **arguments: Any) -> None:
    """Raise if any of these arguments, which Ray has and Sunglint lacks, was given."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"Sunglint does not support {owner}({name}=...).")


def removed(owner: str, advice: str, **arguments: Any) -> None:
    """Raise, as Ray does, if any of these arguments of its first Train API was given."""
    for name, value in arguments.items():
        if value is not None:
            raise DeprecationWarning(f"{owner}({name}=...) was removed from Ray Train. {advice}")


def check_flag(value: Any, name: str) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _duration_or_none(value: Any, name: str) -> float | None:
    if value is not None and not check_amount(value, name):
        raise ValueError(f"{name} must be more than 0, or None to turn it off.")
    return None if value is None else float(value)


def _worker_count(value: Any) -> int | tuple[int, int]:
    if not isinstance(value, tuple | list):
        return check_count(value, "num_workers", 0)
    if not isinstance(value, tuple) or len(value) != 2:
        raise ValueError(f"num_workers must be an int or a tuple (min, max), not {value!r}.")
    least = check_count(value[0], "The min of num_workers", 0)
    return least, check_count(value[1], "The max of num_workers", max(least, 1))


@dataclass
class ScalingConfig:
    """How many workers train, what each one holds, and where they may run.

    `num_workers=(min, max)` takes as many as fit, shrinks when a node is lost, and grows when
    there is room and the group has run for `elastic_resize_monitor_interval_s`. `num_workers=0`
    runs the loop in the process that calls `fit()`, for a debugger, and reserves nothing.

    A worker holds 1 CPU, or 1 GPU with `use_gpu`, unless `resources_per_worker` says otherwise.
    `label_selector` is one selector for all workers, or a list with one for each rank.
    """

    trainer_resources: InitVar[None] = None
    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    use_tpu: InitVar[bool] = False
    topology: InitVar[None] = None
    elastic_resize_monitor_interval_s: float = 60.0

    def __post_init__(self, trainer_resources: None, use_tpu: bool, topology: None) -> None:
        removed("ScalingConfig", "Use resources_per_worker.", trainer_resources=trainer_resources)
        refuse("ScalingConfig", use_tpu=use_tpu, topology=topology)
        self.num_workers = _worker_count(self.num_workers)
        if self.max_workers > _MOST_WORKERS:
            raise ValueError(
                f"num_workers may be at most {_MOST_WORKERS:,}, not {self.max_workers}."
            )
        self.use_gpu = check_flag(self.use_gpu, "use_gpu")
        self.elastic_resize_monitor_interval_s = check_amount(
            self.elastic_resize_monitor_interval_s, "elastic_resize_monitor_interval_s"
        )
        if self.placement_strategy not in get_args(Strategy):
            hint = suggestion(str(self.placement_strategy).upper(), get_args(Strategy))
            raise ValueError(f"{self.placement_strategy!r} is not a placement strategy. {hint}")
        if self.resources_per_worker is not None:
            self._check_resources(check_amounts(self.resources_per_worker, "resources_per_worker"))
        if self.accelerator_type is not None:
            check_type(self.accelerator_type, str, "accelerator_type")
            Selector.parse({ACCELERATOR_TYPE: self.accelerator_type}, "accelerator_type")
        if isinstance(self.label_selector, list) and len(self.label_selector) != self.max_workers:
            raise ValueError(
                f"A list as label_selector needs one selector for each of the {self.max_workers} "
                f"workers, and has {len(self.label_selector)}."
            )
        self._selectors()

    @property
    def elasticity_enabled(self) -> bool:
        """Whether `num_workers` is a range."""
        return isinstance(self.num_workers, tuple)

    @property
    def min_workers(self) -> int:
        """The lower end of `num_workers`. An elastic run needs one worker even if this is 0."""
        return self.num_workers[0] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def max_workers(self) -> int:
        """The upper end of `num_workers`."""
        return self.num_workers[1] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def total_resources(self) -> dict[str, float]:
        """What `max_workers` workers hold together."""
        return {name: amount * self.max_workers for name, amount in self._resources().items()}

    @property
    def num_cpus_per_worker(self) -> float:
        """The CPUs that each worker reserves, once defaults are applied."""
        return self._resources().get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        """The GPUs that each worker reserves: 0 without `use_gpu`, and by default 1 with it."""
        return self._resources().get("GPU", 0)

    @property
    def num_tpus_per_worker(self) -> float:
        """Always 0, since TPUs are refused."""
        return self._resources().get("TPU", 0)

    def _check_resources(self, amounts: dict[str, float]) -> None:
        if "GPU" in amounts and bool(amounts["GPU"]) != self.use_gpu:
            raise ValueError(
                f"resources_per_worker has GPU={amounts['GPU']:g}, "
                f"which contradicts use_gpu={self.use_gpu}."
            )
        if amounts.get("TPU"):
            raise ValueError("Sunglint does not support TPUs in resources_per_worker.")

    def _resources(self) -> dict[str, float]:
        given = self.resources_per_worker
        if given is None:
            return {"GPU" if self.use_gpu else "CPU": 1}
        amounts = {"GPU": 1 if self.use_gpu else 0, **given}
        return {name: amount for name, amount in amounts.items() if amount}

    def _selectors(self) -> list[dict[str, str]]:
        """One for each of `max_workers` ranks."""
        given = self.label_selector
        if isinstance(given, list):
            return [self._with_accelerator(each) for each in given]
        return [self._with_accelerator(given)] * self.max_workers

    def _with_accelerator(self, given: dict[str, str] | None) -> dict[str, str]:
        selector, wanted = Selector.parse(given, "label_selector").to_dict(), self.accelerator_type
        if wanted and selector.setdefault(ACCELERATOR_TYPE, wanted) != wanted:
            raise ValueError(
                f"label_selector has {ACCELERATOR_TYPE}={selector[ACCELERATOR_TYPE]!r}, and "
                f"accelerator_type is {wanted!r}. Give only one of them."
            )
        return selector


@dataclass
class FailureConfig:
    """How many times a run restarts from its latest checkpoint; -1 is no limit.

    `max_failures` counts attempts in which a worker raised, died or stalled while training.
    `controller_failure_limit` counts those in which one died before training began.
    `max_preemption_failures` counts those that lost a node which had announced its preemption,
    or, in an elastic run, any node.

    Ranks on other nodes may go on for `preemption_grace_s` past a preemption's deadline. With
    `relax_collectives_on_preemption` they can still report, if rank 0 is one of them.

    When no rank has made progress for `stall_warning_s`, each one's stack is logged. After
    `stall_timeout_s` the attempt fails. None turns either off.
    """

    max_failures: int = 0
    fail_fast: InitVar[None] = None
    controller_failure_limit: int = UNLIMITED
    max_preemption_failures: int = UNLIMITED
    relax_collectives_on_preemption: bool = False
    preemption_grace_s: float = 0.0
    stall_warning_s: float | None = 600.0
    stall_timeout_s: float | None = None

    def __post_init__(self, fail_fast: None) -> None:
        removed("FailureConfig", "Use max_failures=0.", fail_fast=fail_fast)
        for budget in ("max_failures", "controller_failure_limit", "max_preemption_failures"):
            setattr(self, budget, check_count(getattr(self, budget), budget, UNLIMITED))
        self.relax_collectives_on_preemption = check_flag(
            self.relax_collectives_on_preemption, "relax_collectives_on_preemption"
        )
        self.preemption_grace_s = check_amount(self.preemption_grace_s, "preemption_grace_s")
        self.stall_warning_s = _duration_or_none(self.stall_warning_s, "stall_warning_s")
        self.stall_timeout_s = _duration_or_none(self.stall_timeout_s, "stall_timeout_s")


@dataclass
class LoggingConfig:
    """`log_level` is the least severe level that Train's own messages are shown at."""

    log_level: str = "INFO"

    def __post_init__(self) -> None:
        level = str(self.log_level).upper()
        if not isinstance(logging.getLevelName(level), int):
            raise ValueError(
                f'log_level must be a name such as "INFO" or "WARNING", not {self.log_level!r}.'
            )
        self.log_level = level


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
        advice = "The training loop decides when to pass a checkpoint to report()."
        removed(
            "CheckpointConfig", advice, checkpoint_frequency=frequency, checkpoint_at_end=at_end
        )
        if self.num_to_keep is not None:
            self.num_to_keep = check_count(self.num_to_keep, "num_to_keep", 1)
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
    `storage_path` is a folder, a URI, or a path in `storage_filesystem`, from pyarrow or fsspec.
    """

    name: str
    storage_path: str = field(repr=False)  # A URI may hold credentials.
    storage_filesystem: Any
    failure_config: FailureConfig
    checkpoint_config: CheckpointConfig
    callbacks: list[RayTrainCallback]
    worker_runtime_env: dict[str, Any]
    logging_config: LoggingConfig

    def __init__(
        self,
        name: str | None = None,
        storage_path: str | os.PathLike[str] | None = None,
        storage_filesystem: Any = None,
        failure_config: FailureConfig | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        callbacks: list[RayTrainCallback] | None = None,
        worker_runtime_env: Mapping[str, Any] | None = None,
        logging_config: LoggingConfig | None = None,
        health_config: None = None,
        **others: None,
    ) -> None:
        for argument in others.keys() - _REMOVED_RUN_ARGUMENTS:
            hint = suggestion(argument, self.__dataclass_fields__)
            raise TypeError(f"RunConfig() has no argument {argument!r}. {hint}")
        removed("RunConfig", "Leave it out.", **others)
        refuse("RunConfig", health_config=health_config)
        # With whole seconds, a run would resume an unrelated one that began just before it.
        self.name = name or f"ray_train_run-{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
        check_folder_name(self.name, "name")
        self.storage_path = check_storage_path(storage_path or "~/ray_results", storage_filesystem)
        self.storage_filesystem = storage_filesystem
        self.failure_config = failure_config or FailureConfig()
        check_type(self.failure_config, FailureConfig, "failure_config")
        self.checkpoint_config = checkpoint_config or CheckpointConfig()
        check_type(self.checkpoint_config, CheckpointConfig, "checkpoint_config")
        self.callbacks = callbacks or []
        check_type(self.callbacks, list, "callbacks")
        for callback in self.callbacks:
            check_callback(callback)
        parse_environment(worker_runtime_env or {}, "worker_runtime_env")
        self.worker_runtime_env = dict(worker_runtime_env or {})
        self.logging_config = logging_config or LoggingConfig()
        check_type(self.logging_config, LoggingConfig, "logging_config")

    @property
    def storage_context(self) -> Storage:
        """The run's folder and its filesystem."""
        return Storage(self.storage_path, self.name, self.storage_filesystem)


_REMOVED_RUN_ARGUMENTS = frozenset(
    {"sync_config", "verbose", "stop", "progress_reporter", "log_to_file"}
)
