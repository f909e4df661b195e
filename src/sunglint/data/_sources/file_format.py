"""What a file format must say for its files to be read in parallel."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._blocks.block import Block
from sunglint.data._plan.pushdown import Pushdown
from sunglint.data._sources.files import File

if TYPE_CHECKING:
    from sunglint.data._sources.streams import Span


class UnreadableError(ValueError):
    """Its message continues a sentence that begins with the file's name."""


class Fragment(NamedTuple):
    """The smallest part of a file that can be read by itself."""

    path: str
    nbytes: int
    """About how large its columns are."""
    rows: int | None = None
    part: Any = None
    """Which part, in the format's own terms."""
    position: int = 0
    """Its rows are numbered from here, and no other fragment of the file uses those numbers."""


class Inspection(NamedTuple):
    schema: pa.Schema
    fragments: list[Fragment]


class FileFormat(abc.ABC):
    """By default nothing is known of a file until it is read, and it is read by one task."""

    name: str
    advice: ClassVar[str] = ""
    """What to do when files disagree on a column's type."""
    is_tabular: ClassVar[bool] = True
    """Its files share one schema. If not, each block keeps its own, as images keep their shape."""
    is_thread_safe: ClassVar[bool] = True
    tasks_per_cpu: ClassVar[int] = 2
    """The fewest, where there are enough fragments."""

    def files_to_inspect(self, files: Sequence[File], most_bytes: int | None) -> int:
        """How many of the first files to look into before any is read.

        `most_bytes` limits a format that must parse all of a file to inspect it.
        """
        return 0

    def spans(self, file: File) -> Sequence[Span]:
        """The parts of a large file to inspect separately."""
        return ()

    def inspect(self, filesystem: pafs.FileSystem, file: File, span: Span | None) -> Inspection:
        raise NotImplementedError

    def join(self, parts: Sequence[Inspection]) -> Inspection | None:
        """From those of a file's spans. None if the file must be taken as a whole after all."""
        return None

    def fragments(self, file: File) -> list[Fragment]:
        """Those of a file that is not inspected."""
        return [Fragment(file.path, file.size)]

    def select(self, schema: pa.Schema) -> pa.Schema:
        """The columns that the user asked for, of all that there are."""
        return schema

    def finish(self, block: Block) -> Block:
        """The rows that the user asked for, of a block that has its folders' columns."""
        return block

    @abc.abstractmethod
    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterable[Block]: ...

    def scan(
        self,
        filesystem: pafs.FileSystem,
        fragment: Fragment,
        pushdown: Pushdown,
        schema: pa.Schema | None,
    ) -> Iterator[tuple[int, Block]]:
        """Each block, after the number of its first row. What `pushdown` allows may be left out."""
        position = fragment.position
        for block in self.read(filesystem, fragment):
            yield position, block
            position += block.num_rows


class Naming:
    """Puts a file's name, without credentials, into an error that comes from reading it.

    It is a class so that contextlib's frames stay out of the traceback that the user is shown.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, UnreadableError):
            raise ValueError(f"{uris.scrub(self._path)} {error}") from None
        if isinstance(error, pa.ArrowInvalid | pa.ArrowKeyError | pa.ArrowNotImplementedError):
            kind = ValueError
        elif not (isinstance(error, OSError) and kind.__module__ == "builtins"):
            return
        raise kind(uris.scrub(f"{self._path} cannot be read: {error}")) from None
