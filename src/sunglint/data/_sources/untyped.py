"""What CSV and JSON share: a file's types are known only once all of it has been parsed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sunglint.data._sources.file_format import FileFormat
from sunglint.data._sources.files import File
from sunglint.data._sources.streams import Span, spans_of


class UntypedFormat(FileFormat):
    def files_to_inspect(self, files: Sequence[File], most_bytes: int | None) -> int:
        """Inspecting a file costs as much as reading it, so of many only the first are."""
        if len(files) == 1 and not self.spans(files[0]):
            return 0
        before = itertools.accumulate((file.size for file in files[:-1]), initial=0)
        return sum(most_bytes is None or nbytes < most_bytes for nbytes in before)

    def spans(self, file: File) -> Sequence[Span]:
        return spans_of(file)
