"""Load, transform and stream datasets, through Ray Data's API."""

# ruff: noqa: E402  (the extra is checked before anything imports it)
from typing import TYPE_CHECKING, Any

from sunglint.core.extras import require_extra

require_extra("data", "numpy", "pyarrow")

from sunglint.data._methods.combining import MixStoppingCondition
from sunglint.data._plan.compute import ActorPoolStrategy, TaskPoolStrategy
from sunglint.data._seeds import RandomSeedConfig
from sunglint.data._sinks.modes import SaveMode
from sunglint.data._sources.from_memory import (
    from_arrow,
    from_arrow_refs,
    from_blocks,
    from_huggingface,
    from_items,
    from_numpy,
    from_numpy_refs,
    from_pandas,
    from_pandas_refs,
    from_torch,
    range,
    range_tensor,
)
from sunglint.data._sources.read_api import (
    read_binary_files,
    read_csv,
    read_datasource,
    read_images,
    read_json,
    read_numpy,
    read_parquet,
    read_sql,
    read_text,
)
from sunglint.data._transforms.bad_rows import BadRows, TooManyBadRowsError
from sunglint.data.context import DataContext, ExecutionOptions, ExecutionResources
from sunglint.data.dataset import Dataset, MaterializedDataset, Schema
from sunglint.data.datasource import (
    BlockBasedFileDatasink,
    Datasink,
    Datasource,
    FileShuffleConfig,
    Partitioning,
    ReadTask,
    RowBasedFileDatasink,
)
from sunglint.data.iterator import DataIterator
from sunglint.data.preprocessor import Preprocessor

__all__ = [
    "ActorPoolStrategy",
    "BadRows",
    "BlockBasedFileDatasink",
    "DataContext",
    "DataIterator",
    "Dataset",
    "Datasink",
    "Datasource",
    "ExecutionOptions",
    "ExecutionResources",
    "FileShuffleConfig",
    "MaterializedDataset",
    "MixStoppingCondition",
    "Partitioning",
    "Preprocessor",
    "RandomSeedConfig",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "Schema",
    "TaskPoolStrategy",
    "TooManyBadRowsError",
    "from_arrow",
    "from_arrow_refs",
    "from_blocks",
    "from_huggingface",
    "from_items",
    "from_numpy",
    "from_numpy_refs",
    "from_pandas",
    "from_pandas_refs",
    "from_torch",
    "range",
    "range_tensor",
    "read_binary_files",
    "read_csv",
    "read_datasource",
    "read_images",
    "read_json",
    "read_numpy",
    "read_parquet",
    "read_sql",
    "read_text",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name.startswith("read_"):
            readers = ", ".join(each for each in __all__ if each.startswith("read_"))
            raise AttributeError(
                f"Sunglint does not provide {name}. It has {readers}. For another format, derive "
                "from Datasource, or decode the output of read_binary_files in map()."
            )
        raise AttributeError(
            f"sunglint.data has no attribute {name!r}. docs/data.md lists what it provides."
        )
