"""The checkpoints that a run's folder really holds: its index, checked against its files."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from sunglint.core.storage.location import Location
from sunglint.train._checkpoint import METADATA, Checkpoint
from sunglint.train._storage.index import Entry, Index, read_index
from sunglint.train._storage.layout import INDEX
from sunglint.train._storage.ray_folder import RAYS_INDEX, read_rays_index
from sunglint.train._storage.retention import worst_first

logger = logging.getLogger("sunglint.train")

Tree = Mapping[str, int | None]

_MOST_LOOKS = 20


class StoredCheckpoint(NamedTuple):
    entry: Entry
    checkpoint: Checkpoint


def find_index(folder: Location) -> Index | None:
    """Sunglint's index, or else Ray's."""
    if (folder / INDEX).is_file():
        return read_index(folder)
    return read_rays_index(folder) if (folder / RAYS_INDEX).is_file() else None


def require_index(folder: Location) -> Index:
    if (index := find_index(folder)) is None:
        raise FileNotFoundError(
            f"{folder} is not a run's folder: it has no {INDEX}. "
            "A run's folder is RunConfig's storage_path, followed by its name."
        )
    return index


def measure(tree: Tree) -> tuple[int, int]:
    """How many files and bytes a checkpoint has. Its metadata may change, and is left out."""
    sizes = [size for name, size in tree.items() if size is not None and name != METADATA]
    return len(sizes), sum(sizes)


def whole_checkpoints(folder: Location, index: Index) -> list[StoredCheckpoint]:
    """Worst first. One that is missing or incomplete is left out, with a warning."""
    found, flaws = _inspect(folder, index)
    for each in flaws:
        logger.warning(each)
    return found


def observe_checkpoints(folder: Location) -> list[StoredCheckpoint]:
    """The same, for a reader. If a live run prunes between the two looks, it looks again."""
    index = require_index(folder)
    for _ in range(_MOST_LOOKS):
        found, flaws = _inspect(folder, index)
        if not flaws:
            return found
        earlier, index = index, require_index(folder)
        if [entry.number for entry in earlier] == [entry.number for entry in index]:
            break
    return whole_checkpoints(folder, index)


def flaw_of(place: Location, entry: Entry, tree: Tree | None = None) -> str | None:
    """Why a checkpoint must be skipped, if it must."""
    tree = tree or place.tree()
    files, size = measure(tree)
    if not tree and not place.is_folder():
        return f"The checkpoint {place} is missing, and is skipped."
    if files < entry.files or size < entry.size:
        return (
            f"The checkpoint {place} is incomplete, and is skipped. It was stored with "
            f"{entry.size} bytes in {entry.files} files, and has {size} in {files}."
        )
    return None


def _inspect(folder: Location, index: Index) -> tuple[list[StoredCheckpoint], list[str]]:
    # One listing of a store, in place of one for each checkpoint.
    trees = {} if folder.is_local else _by_first_name(folder.tree())
    found, flaws = [], []
    for entry in index.rays_order or worst_first(index, index.ranking):
        name = entry.staged if entry.staged and (folder / entry.staged).is_folder() else entry.name
        if flaw := flaw_of(folder / name, entry, trees.get(name)):
            flaws.append(flaw)
        else:
            found.append(StoredCheckpoint(entry, Checkpoint._at(folder / name)))
    return found, flaws


def _by_first_name(tree: Tree) -> dict[str, dict[str, int | None]]:
    trees: dict[str, dict[str, int | None]] = {}
    for path, size in tree.items():
        first, _, rest = path.partition("/")
        if rest:
            trees.setdefault(first, {})[rest] = size
    return trees
