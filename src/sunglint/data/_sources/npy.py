"""Reads NumPy's .npy files, a row for each item along the first axis."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
from numpy.lib import format as npy
from numpy.typing import NDArray

from sunglint.data._blocks import batches
from sunglint.data._blocks.block import Block
from sunglint.data._sources.file_format import FileFormat, Fragment, UnreadableError
from sunglint.data._sources.streams import CHUNK_BYTES, open_by_name, read_all

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


@dataclass(frozen=True)
class NumpyFormat(FileFormat):
    allow_pickle: bool
    load_options: Mapping[str, Any]
    stream_options: Mapping[str, Any]
    name = "ReadNumpy"
    is_tabular = False

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        for array in self._arrays(filesystem, fragment.path):
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            if (names := array.dtype.names) and array.ndim == 1:
                records = batches.to_block({name: array[name] for name in names})
                yield pa.table({"data": records.to_struct_array()})
            else:
                yield batches.to_block({"data": array})

    def _arrays(self, filesystem: pafs.FileSystem, path: str) -> Iterator[NDArray[Any]]:
        try:
            with open_by_name(filesystem, path, self.stream_options) as stream:
                if read_header := _HEADER_READERS.get(npy.read_magic(stream)):
                    limit = {k: v for k, v in self.load_options.items() if k == "max_header_size"}
                    shape, by_column, dtype = read_header(stream, **limit)
                    if shape and all(shape) and not (by_column or dtype.hasobject):
                        yield from _runs_of_rows(stream, shape, dtype)
                        return
            with open_by_name(filesystem, path, self.stream_options) as stream:
                content = io.BytesIO(read_all(stream))
            yield np.atleast_1d(
                np.load(content, allow_pickle=self.allow_pickle, **self.load_options)
            )
        except (ValueError, EOFError) as error:
            raise UnreadableError(f"cannot be read as a .npy file: {error}") from None


def _runs_of_rows(
    stream: pa.NativeFile, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[NDArray[Any]]:
    """A file larger than memory is read a part at a time."""
    row_bytes = dtype.itemsize * math.prod(shape[1:])
    step = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, shape[0], step):
        rows = min(step, shape[0] - start)
        if len(content := stream.read(rows * row_bytes)) < rows * row_bytes:
            raise ValueError(f"it ends before the last of its {shape[0]} rows.")
        yield np.frombuffer(content, dtype).reshape(rows, *shape[1:])
    if stream.read(1):
        raise ValueError("more follows its array, as when np.save is called twice on one file.")
