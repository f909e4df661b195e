"""The files that one attempt of a task writes before they are committed.

Each has a random name, so those of an attempt that died clash with nothing and are never reported.
"""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass
class StagedFile:
    staged: str
    """Its name in the staging folder."""
    name: str
    """Its path from the output folder, once committed."""
    schema: bytes | None = None
    """Serialised, for a format in which all files of a write should have the same."""
    is_empty: bool = False


class Stage:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.files: list[StagedFile] = []

    def reserve(self, name: str) -> str:
        """The path at which to write the file that will be `name`."""
        # No format's extension, or another tool's recursive glob would take it for data.
        self.files.append(StagedFile(f"{os.urandom(12).hex()}.staged", name))
        return f"{self.folder}/{self.files[-1].staged}"
