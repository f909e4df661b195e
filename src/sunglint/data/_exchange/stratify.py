"""Splits off the last rows of each class: one round of tasks counts them, and another cuts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.core import objects
from sunglint.data._blocks.block import Block, BlockInfo, Piece
from sunglint.data._exchange.keys import canonical, require_keys
from sunglint.data._exchange.ordering import take
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request


def stratified_split(
    pieces: Sequence[Piece], column: str, test_fraction: float, submitter: Submitter
) -> tuple[list[Piece], list[Piece]]:
    pieces = [piece for piece in pieces if piece.rows]
    for piece in pieces:
        require_keys(piece.schema, [column], "stratify")
    inputs = [(piece.ref, piece.start, piece.rows, column) for piece in pieces]
    counts = submitter.run_each(_count, "CountClasses", Request(), inputs)

    totals: Counter[Any] = Counter()
    for classes in counts:
        totals.update(classes)
    to_keep = {label: rows - int(rows * test_fraction) for label, rows in totals.items()}
    calls = []
    for arguments, classes in zip(inputs, counts, strict=True):
        calls.append((*arguments, [to_keep[label] for label in classes]))
        for label, rows in classes.items():
            to_keep[label] -= rows

    sides: tuple[list[Piece], list[Piece]] = [], []
    for *blocks, infos in submitter.finish_each(_cut, "SplitClasses", Request(), calls, 3):
        for side, block, info in zip(sides, blocks, objects.get(infos), strict=True):
            side.append(Piece(block, 0, *info))
    return sides


def _classes(labels: pa.ChunkedArray) -> tuple[list[Any], NDArray[Any]]:
    """The distinct labels, and each row's position among them."""
    encoded = canonical(labels).dictionary_encode(null_encoding="encode")
    # NaN is one class, though it does not equal itself.
    distinct = [label if label == label else ("nan",) for label in encoded.dictionary.to_pylist()]
    return distinct, encoded.indices.to_numpy()


def _count(block: Block, start: int, rows: int, column: str) -> dict[Any, int]:
    labels, codes = _classes(block[column].slice(start, rows))
    return dict(zip(labels, np.bincount(codes).tolist(), strict=True))


def _cut(
    block: Block, start: int, rows: int, column: str, to_keep: list[int]
) -> tuple[Block, Block, list[BlockInfo]]:
    block = block.slice(start, rows)
    _, codes = _classes(block[column])
    order = np.argsort(codes, kind="stable")
    place_in_class = np.empty(rows, np.int64)
    place_in_class[order] = np.arange(rows) - np.searchsorted(codes[order], codes[order])
    kept = place_in_class < np.array(to_keep)[codes]
    train, test = take(block, np.flatnonzero(kept)), take(block, np.flatnonzero(~kept))
    return train, test, [BlockInfo.of(train), BlockInfo.of(test)]
