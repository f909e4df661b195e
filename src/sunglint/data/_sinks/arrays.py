"""Writes one column of arrays, as NumPy files or as images."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.data._sinks.columns import require_column
from sunglint.data.block import BlockAccessor
from sunglint.data.datasource.datasink import TaskContext
from sunglint.data.datasource.file_datasink import BlockBasedFileDatasink, RowBasedFileDatasink


class NumpyDatasink(BlockBasedFileDatasink):
    def __init__(self, path: str | os.PathLike[str], column: str, **file_arguments: Any) -> None:
        super().__init__(path, file_format="npy", **file_arguments)
        self._column = column

    def write_block_to_file(self, block: BlockAccessor, file: pa.NativeFile) -> None:
        require_column(block.to_arrow(), self._column, "column")
        np.save(file, block.to_numpy(self._column))


class ImageDatasink(RowBasedFileDatasink):
    def __init__(
        self, path: str | os.PathLike[str], column: str, file_format: str, **file_arguments: Any
    ) -> None:
        super().__init__(path, file_format=file_format, **file_arguments)
        try:
            from PIL import Image
        except ImportError:
            raise ImportError("write_images needs Pillow: pip install pillow") from None
        self._column = column
        self._format = Image.registered_extensions().get(f".{file_format}".lower())
        if self._format not in Image.SAVE:
            raise ValueError(
                f"Pillow cannot write file_format={file_format!r}. Try 'png', 'jpeg' or 'tiff'."
            )

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        images = pa.table({"image": require_column(block.to_arrow(), self._column, "column")})
        super().write_block(BlockAccessor.for_block(images), block_index, ctx)

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        from PIL import Image

        pixels = np.asarray(row["image"])
        if pixels.ndim == 3 and pixels.shape[2] == 1:
            pixels = pixels[:, :, 0]
        encoded = io.BytesIO()  # Some formats seek, and a store's stream cannot.
        try:
            Image.fromarray(pixels).save(encoded, self._format)
        except (TypeError, ValueError, IndexError, OSError) as error:
            raise ValueError(
                f"The column {self._column!r} holds {pixels.dtype} of the shape {pixels.shape}, "
                f"which cannot be saved as {self._format}: {error}. An image is usually uint8, "
                "of the shape (height, width) or (height, width, channels)."
            ) from None
        file.write(encoded.getbuffer())
