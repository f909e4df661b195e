"""The names of written files."""

from __future__ import annotations

__all__ = ["FilenameProvider"]


class FilenameProvider:
    """Derive from this and define `get_filename_for_task`, to choose the names of written files.

    Where a task writes several files, numbers are put before the extension to tell them apart.
    """

    dataset_uuid: str | None = None
    file_format: str | None = None

    def __init__(self, dataset_uuid: str | None = None, file_format: str | None = None) -> None:
        self.dataset_uuid = dataset_uuid
        self.file_format = file_format

    def get_filename_for_task(self, write_uuid: str, task_index: int) -> str:
        """A name within the output folder, which must differ from task to task."""
        prefix = "" if self.dataset_uuid is None else f"{self.dataset_uuid}_"
        extension = "" if self.file_format is None else f".{self.file_format}"
        return f"{prefix}{write_uuid}_{task_index:06}{extension}"
