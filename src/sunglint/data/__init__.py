"""Load, transform and stream datasets, through Ray Data's API."""

# ruff: noqa: E402  (the extra is checked before anything imports it)
from typing import TYPE_CHECKING, Any

from sunglint.core.extras import require_extra

require_extra("data", "numpy", "pyarrow")

from sunglint.data._methods.combining import MixStoppingCondition
from sunglint.data._plan.compute import ActorPoolStrategy, TaskPoolStrategy
from sunglint.data._seeds import RandomSeedConfig
from sunglint.data._sinks.write import SaveMode
from sunglint.data._sources.create import read_csv, read_parquet
from sunglint.data._sources.from_memory import from_items, range
from sunglint.data.context import DataContext, ExecutionOptions, ExecutionResources
from sunglint.data.dataset import Dataset, MaterializedDataset, Schema
from sunglint.data.iterator import DataIterator

__all__ = [
    "ActorPoolStrategy",
    "DataContext",
    "DataIterator",
    "Dataset",
    "ExecutionOptions",
    "ExecutionResources",
    "MaterializedDataset",
    "MixStoppingCondition",
    "RandomSeedConfig",
    "SaveMode",
    "Schema",
    "TaskPoolStrategy",
    "from_items",
    "range",
    "read_csv",
    "read_parquet",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise AttributeError(
            f"sunglint.data has no attribute {name!r}. docs/data.md lists what it provides."
        )
