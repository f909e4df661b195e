"""The order in which a read takes its files."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sunglint.data._arguments import optional_number
from sunglint.data._sources.file_format import Fragment


@dataclass(frozen=True)
class FileShuffleConfig:
    """Read files in a random order, which a `seed` makes the same in every run of the program.

    Each execution of the dataset has an order of its own, unless `reseed_after_execution` is
    False. `small_chunks_shuffle` also parts the pieces of large files.
    """

    seed: int | None = None
    reseed_after_execution: bool = True
    small_chunks_shuffle: bool = False

    def __post_init__(self) -> None:
        optional_number(self.seed, "seed", least=0)

    def get_seed(self, execution_idx: int = 0) -> int | None:
        """The seed of the execution with this number."""
        if self.seed is None or not self.reseed_after_execution:
            return self.seed
        return int(np.random.SeedSequence([self.seed, execution_idx]).generate_state(1)[0])


def parse_shuffle(shuffle: Any) -> FileShuffleConfig | None:
    if shuffle is None or isinstance(shuffle, FileShuffleConfig):
        return shuffle
    if shuffle == "files":
        return FileShuffleConfig()
    raise ValueError(f'shuffle must be "files", a FileShuffleConfig or None, not {shuffle!r}.')


def shuffled(
    fragments: Sequence[Fragment], config: FileShuffleConfig, execution: int
) -> list[Fragment]:
    if config.small_chunks_shuffle:
        units = [[fragment] for fragment in fragments]
    else:
        units = [list(run) for _, run in itertools.groupby(fragments, lambda each: each.path)]
    order = np.random.default_rng(config.get_seed(execution)).permutation(len(units))
    return [fragment for position in order for fragment in units[position]]
