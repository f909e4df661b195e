"""Decodes each image file into one row, with Pillow."""

from __future__ import annotations

import contextlib
import importlib.util
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.data._arguments import whole_number
from sunglint.data._blocks import tensors
from sunglint.data._blocks.block import Block
from sunglint.data._sources.file_format import FileFormat, Fragment, Inspection, UnreadableError
from sunglint.data._sources.files import File
from sunglint.data._sources.streams import Span, open_by_name, read_all

if TYPE_CHECKING:
    from PIL.Image import Image

_DECODERS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
"""Pillow has more, and some of them run other programs on the file."""
_SAMPLED_FILES = 8


@dataclass(frozen=True)
class ImageFormat(FileFormat):
    size: tuple[int, int] | None
    """Height, then width."""
    mode: str | None
    stream_options: Mapping[str, Any]
    name = "ReadImage"
    is_tabular = False
    tasks_per_cpu = 8  # What follows is often a model, for which a few images are much work.

    @classmethod
    def parse(cls, size: Any, mode: Any, stream_options: Mapping[str, Any]) -> ImageFormat:
        if importlib.util.find_spec("PIL") is None:
            raise ModuleNotFoundError(
                "read_images needs Pillow. Install it with: pip install pillow", name="PIL"
            )
        from PIL.Image import MODES

        if mode is not None and mode not in MODES:
            raise ValueError(f"mode must be one of Pillow's, such as 'RGB' or 'L', not {mode!r}.")
        if size is not None:
            if not isinstance(size, tuple | list) or len(size) != 2:
                raise ValueError(f"size must be (height, width), not {size!r}.")
            size = (whole_number(size[0], "size's height"), whole_number(size[1], "size's width"))
        return cls(size, mode, stream_options)

    def files_to_inspect(self, files: Sequence[File], most_bytes: int | None) -> int:
        """A few headers tell how much larger than its file an image is."""
        return min(len(files), _SAMPLED_FILES)

    def inspect(self, filesystem: pafs.FileSystem, file: File, span: Span | None) -> Inspection:
        from PIL.Image import getmodebands

        with self._opened(filesystem, file.path) as image:
            height, width = self.size or (image.height, image.width)
            nbytes = height * width * getmodebands(self.mode or image.mode)
        return Inspection(pa.schema([]), [Fragment(file.path, nbytes, rows=1)])

    def fragments(self, file: File) -> list[Fragment]:
        return [Fragment(file.path, file.size, rows=1)]

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        from PIL.Image import Resampling

        with self._opened(filesystem, fragment.path) as image:
            if self.size is not None and self.size != (image.height, image.width):
                image = image.resize((self.size[1], self.size[0]), Resampling.BILINEAR)
            if self.mode not in (None, image.mode):
                image = image.convert(self.mode)
            pixels = np.asarray(image)
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        yield pa.Table.from_arrays([tensors.from_numpy(pixels[np.newaxis])], ["image"])

    @contextlib.contextmanager
    def _opened(self, filesystem: pafs.FileSystem, path: str) -> Iterator[Image]:
        import PIL.Image

        with open_by_name(filesystem, path, self.stream_options) as stream:
            content = io.BytesIO(read_all(stream))
        try:
            with PIL.Image.open(content, formats=_DECODERS) as image:
                yield image
        except PIL.UnidentifiedImageError:
            raise UnreadableError(
                f"is not an image in one of the formats {', '.join(_DECODERS)}. To pass over such "
                "files, use read_binary_files and decode them in map(..., on_error=...)."
            ) from None
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise UnreadableError(f"cannot be decoded: {error}") from None
