"""The checkpoints that a run's folder really holds: its index, checked against its files."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

from sunglint.train._checkpoint import METADATA, Checkpoint
from sunglint.train._index import Entry, Index, read_index
from sunglint.train._location import Location
from sunglint.train._ray_folder import RAYS_INDEX, read_rays_index
from sunglint.train._retention import worst_first
from sunglint.train._storage import INDEX

logger = logging.getLogger("sunglint.train")

Tree = Mapping[str, int | None]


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
    # One listing of a store, in place of one for each checkpoint.
    trees = {} if folder.is_local else _by_first_name(folder.tree())
    found = []
    for entry in worst_first(index, index.ranking):
        name = entry.staged if entry.staged and (folder / entry.staged).is_folder() else entry.name
        if is_whole(folder / name, entry, trees.get(name)):
            found.append(StoredCheckpoint(entry, Checkpoint._at(folder / name)))
    return found


def is_whole(place: Location, entry: Entry, tree: Tree | None = None) -> bool:
    """Warns if it is not."""
    tree = tree or place.tree()
    files, size = measure(tree)
    if not tree and not place.is_folder():
        logger.warning("The checkpoint %s is missing, and is skipped.", place)
    elif files < entry.files or size < entry.size:
        logger.warning(
            "The checkpoint %s is incomplete, and is skipped. It was stored with %d bytes in "
            "%d files, and has %d in %d.",
            *(place, entry.size, entry.files, size, files),
        )
    else:
        return True
    return False


def _by_first_name(tree: Tree) -> dict[str, dict[str, int | None]]:
    trees: dict[str, dict[str, int | None]] = {}
    for path, size in tree.items():
        first, _, rest = path.partition("/")
        if rest:
            trees.setdefault(first, {})[rest] = size
    return trees
