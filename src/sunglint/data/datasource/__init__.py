"""What custom sources and sinks are made of, and the options of the built-in ones."""

from sunglint.data._sinks.modes import SaveMode
from sunglint.data._sources.custom import Datasource, FileBasedDatasource, ReadTask
from sunglint.data._sources.file_shuffle import FileShuffleConfig
from sunglint.data._sources.partitioning import (
    Partitioning,
    PartitionStyle,
    PathPartitionFilter,
    PathPartitionParser,
)
from sunglint.data._sources.sql import Connection
from sunglint.data.datasource.datasink import Datasink, TaskContext, WriteResult, WriteReturnType
from sunglint.data.datasource.file_datasink import BlockBasedFileDatasink, RowBasedFileDatasink
from sunglint.data.datasource.filename_provider import FilenameProvider

__all__ = [
    "BlockBasedFileDatasink",
    "Connection",
    "Datasink",
    "Datasource",
    "FileBasedDatasource",
    "FileShuffleConfig",
    "FilenameProvider",
    "PartitionStyle",
    "Partitioning",
    "PathPartitionFilter",
    "PathPartitionParser",
    "ReadTask",
    "RowBasedFileDatasink",
    "SaveMode",
    "TaskContext",
    "WriteResult",
    "WriteReturnType",
]
