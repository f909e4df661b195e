"""Reads each file as one row of bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.data._blocks.block import Block
from sunglint.data._sources.file_format import FileFormat, Fragment
from sunglint.data._sources.files import File
from sunglint.data._sources.streams import open_by_name, read_all


@dataclass(frozen=True)
class BinaryFormat(FileFormat):
    stream_options: Mapping[str, Any]
    name = "ReadBinary"
    tasks_per_cpu = 8

    def fragments(self, file: File) -> list[Fragment]:
        return [Fragment(file.path, file.size, rows=1)]

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        with open_by_name(filesystem, fragment.path, self.stream_options) as stream:
            content = read_all(stream)
        data_type = pa.binary() if len(content) < 2**31 - 1 else pa.large_binary()
        yield pa.Table.from_arrays([pa.array([content], data_type)], ["bytes"])
