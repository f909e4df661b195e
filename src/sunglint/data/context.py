"""The settings that a dataset runs under."""

from __future__ import annotations

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sunglint.core.labels import Selector
from sunglint.core.resources import check_amount
from sunglint.core.spelling import suggestion
from sunglint.data._arguments import whole_number
from sunglint.data.checkpoint import CheckpointConfig

__all__ = ["DataContext", "ExecutionOptions", "ExecutionResources"]


class _Settings:
    """Refuses a name that is not a field, so that no setting is silently ignored."""

    def __setattr__(self, name: str, value: Any) -> None:
        known = [each.name for each in dataclasses.fields(self)]  # type: ignore[arg-type]
        if name not in known:
            raise AttributeError(
                f"Sunglint's {type(self).__name__} has no setting {name!r}. "
                f"{suggestion(name, known)}"
            )
        super().__setattr__(name, value)


@dataclass
class ExecutionResources(_Settings):
    """Limits on what one dataset uses at a time. None is no limit."""

    cpu: float | None = None
    gpu: float | None = None
    object_store_memory: float | None = None
    memory: float | None = None

    @classmethod
    def for_limits(
        cls,
        cpu: float | None = None,
        gpu: float | None = None,
        object_store_memory: float | None = None,
        memory: float | None = None,
    ) -> ExecutionResources:
        """Upper bounds, for `resource_limits`. What is left out keeps its default."""
        return cls(cpu, gpu, object_store_memory, memory)

    def copy(self, **changes: float | None) -> ExecutionResources:
        """The same amounts, but for those that are named."""
        return dataclasses.replace(self, **changes)


@dataclass
class ExecutionOptions(_Settings):
    """Where a dataset's work runs, and how much of it at once. Order is always preserved."""

    resource_limits: ExecutionResources | None = field(default_factory=ExecutionResources)
    exclude_resources: ExecutionResources | None = None
    preserve_order: bool = False
    actor_locality_enabled: bool = True
    verbose_progress: bool | None = None
    label_selector: dict[str, str] | None = None


@dataclass
class DataContext(_Settings):
    """A dataset copies the current context when it is created, and keeps it as `ds.context`."""

    target_max_block_size: int | None = 128 * 2**20
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    execution_no_progress_timeout_s: float = 1800
    """How long to wait with nothing finishing before giving up. -1 is for ever."""
    target_min_block_size: int = 2**20
    """Blocks are not made smaller than this to fit the memory budget."""
    max_errored_blocks: int = 0
    """How many tasks may raise, and lose their rows, before the dataset fails. -1 is any number."""
    retried_map_errors: bool | list[str] = False
    """Which errors are tried again, `max_map_retries` times: all, or those that match a pattern."""
    max_map_retries: int = 0
    actor_task_retry_on_errors: bool | list[type[BaseException]] = False
    raise_original_map_exception: bool = False
    wait_for_min_actors_s: float = -1
    """How long a pool's first actors may take to start. -1 is for ever."""
    enforce_schemas: bool = False
    """Warn when an operator's blocks differ in their columns."""
    scheduling_strategy: Any = "DEFAULT"
    enable_arrow_backed_pandas_conversion: bool = True
    checkpoint_config: CheckpointConfig | None = None
    """With this, a write that was cut short goes on from where it was."""
    type_inference_bytes: int | None = 2**30
    """How much of a read's CSV or JSON files is parsed first, for their types. None is all."""
    enable_progress_bars: bool = True
    enable_optimizer: bool = True
    """With False, each call runs as an operator of its own, as it was written."""

    # These only tune Ray's own logs and block counts, and have no effect.
    read_op_min_num_blocks: int = 200
    enable_operator_progress_bars: bool = True
    enable_rich_progress_bars: bool = False
    use_ray_tqdm: bool = True
    print_on_execution_start: bool = True
    verbose_stats_logs: bool = False

    _current: ClassVar[DataContext | None] = None

    @staticmethod
    def get_current() -> DataContext:
        """This process's context, which datasets created from now on will copy."""
        if DataContext._current is None:
            DataContext._current = DataContext()
        return DataContext._current

    def copy(self) -> DataContext:
        """A deep copy, so a change to its `execution_options` leaves the original alone."""
        return copy.deepcopy(self)

    def _checked(self) -> DataContext:
        """A copy for one execution, after a check of what was assigned."""
        if not isinstance(options := self.execution_options, ExecutionOptions):
            raise TypeError(f"execution_options must be an ExecutionOptions, not {options!r}.")
        for name in ("resource_limits", "exclude_resources"):
            if not isinstance(given := getattr(options, name), ExecutionResources | None):
                raise TypeError(f"{name} must be an ExecutionResources, not {given!r}.")
        for name, amount in self._excluded.items():
            check_amount(amount, f"exclude_resources.{name}")
        whole_number(self.target_min_block_size, "target_min_block_size", least=0)
        if not isinstance(config := self.checkpoint_config, CheckpointConfig | None):
            raise TypeError(f"checkpoint_config must be a data CheckpointConfig, not {config!r}.")
        whole_number(self.max_errored_blocks, "max_errored_blocks", least=-1)
        whole_number(self.max_map_retries, "max_map_retries", least=0)
        for name, kind in (("retried_map_errors", str), ("actor_task_retry_on_errors", type)):
            value = getattr(self, name)
            listed = isinstance(value, list | tuple) and all(isinstance(v, kind) for v in value)
            if not (listed or isinstance(value, bool)):
                raise TypeError(f"{name} must be a bool or a list of {kind.__name__}: {value!r}.")
        Selector.parse(options.label_selector)
        if self.target_max_block_size is not None:
            whole_number(self.target_max_block_size, "target_max_block_size")
        if self.type_inference_bytes is not None:
            whole_number(self.type_inference_bytes, "type_inference_bytes")
        for name, amount in self._limits.items():
            check_amount(amount, f"resource_limits.{name}")
        if self.execution_no_progress_timeout_s != -1:
            check_amount(self.execution_no_progress_timeout_s, "execution_no_progress_timeout_s")
        if self.wait_for_min_actors_s not in (-1, math.inf):
            check_amount(self.wait_for_min_actors_s, "wait_for_min_actors_s")
        return self.copy()

    @property
    def _limits(self) -> dict[str, float]:
        limits = vars(self.execution_options.resource_limits or ExecutionResources())
        return {name: value for name, value in limits.items() if value not in (None, math.inf)}

    @property
    def _excluded(self) -> dict[str, float]:
        excluded = vars(self.execution_options.exclude_resources or ExecutionResources())
        return {name: value for name, value in excluded.items() if value}

    @property
    def _block_bytes(self) -> int:
        return self.target_max_block_size or 2**62

    @property
    def _patience_s(self) -> float:
        timeout = self.execution_no_progress_timeout_s
        return timeout if timeout > 0 else math.inf
