"""Dealing rows and resuming, with no session: a piece's `ref` is the list of its block's rows."""

import itertools
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.data._blocks.block import Mark, Piece
from sunglint.data._ingest.dealer import Dealer
from sunglint.data._ingest.position import (
    Chunks,
    Edition,
    Place,
    Position,
    Progress,
    from_state,
    to_state,
)
from sunglint.data._ingest.reading import Reading
from sunglint.data._ingest.remainder import ahead_of

quick = settings(max_examples=100, deadline=None, derandomize=True)
blocks = st.lists(st.tuples(st.integers(0, 20), st.booleans()), max_size=12)
"""Each block's rows, and whether an execution can begin at it."""
windows = st.sampled_from([0, 0, 2, 7, 32])
FRESH = Position(Edition(0, ()), Progress())


def rows_of(piece):
    return piece.ref[piece.start : piece.start + piece.rows]


def stream(shape, mark):
    first = 0
    for unit, (rows, is_marked) in enumerate(shape):
        if unit >= mark.unit:
            own = Mark(unit, 0, first) if is_marked else None
            yield Piece(list(range(first, first + rows)), 0, rows, rows, None, (), own)
        first += rows


def select(piece, mask):
    kept = list(itertools.compress(rows_of(piece), mask))
    return Piece(kept, 0, len(kept), len(kept), None)


def read(shape, saved, consumers, equal, window, most=None):
    """What each consumer is handed, up to `most` rows, and the state that the first then saves."""
    handed, readings = [], []
    for rank in range(consumers):
        position = saved.handed_to(rank, consumers, equal)
        pieces = ahead_of(position.place, stream(shape, position.place.mark), select)
        rounds = iter(Dealer(pieces, consumers, equal, position.place).deal, None)
        reading = Reading(position, rank, window, rank if window else None)
        needed = itertools.chain.from_iterable(reading.needed(each[rank] for each in rounds))
        tables = reading.arranged(pa.table({"id": rows_of(piece)}) for piece in needed)
        rows = (row for table in tables for row in table["id"].to_pylist())
        handed.append([])
        for row in itertools.islice(rows, most):
            reading.taken += 1
            handed[-1].append(row)
        readings.append(reading)
    position = readings[0].position
    if window:
        position = position._replace(
            progress=position.progress._replace(seeds=tuple(range(consumers)))
        )
    return handed, from_state(json.loads(json.dumps(to_state(position, "ds"))))[0]


@quick
@given(blocks, st.integers(1, 5), st.booleans())
def test_dealing_gives_each_row_once_and_shares_evenly(shape, consumers, equal):
    hands, _ = read(shape, FRESH, consumers, equal, 0)
    rows = sum(size for size, _ in shape)
    assert sorted(itertools.chain(*hands)) == list(range(rows - rows % consumers * equal))
    assert max(map(len, hands)) - min(map(len, hands)) <= (0 if equal else 1)


@quick
@given(blocks, st.integers(1, 4), windows)
def test_where_blocks_end_makes_no_difference_to_who_gets_which_row(shape, consumers, window):
    start = Position(FRESH.edition, Progress(consumers, True), Place(chunks=Chunks(1, 4)))
    whole = [(sum(size for size, _ in shape), True)]
    assert (
        read(shape, start, consumers, True, window)[0]
        == (read(whole, start, consumers, True, window)[0])
    )


@quick
@given(blocks, st.integers(1, 4), st.booleans(), windows, st.lists(st.integers(0, 25), max_size=4))
def test_consumers_that_stop_anywhere_go_on_with_the_same_sequence(
    shape, consumers, equal, window, stops
):
    position, seen = FRESH, [[] for _ in range(consumers)]
    for most in (*stops, None):
        handed, position = read(shape, position, consumers, equal, window, most)
        seen = [before + now for before, now in zip(seen, handed, strict=True)]
    assert seen == read(shape, FRESH, consumers, equal, window)[0]


@settings(quick, max_examples=300)
@given(blocks, st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=5), windows)
def test_each_row_is_seen_once_however_often_the_number_of_consumers_changes(shape, stints, window):
    position, seen = FRESH, []
    for consumers, most in stints:
        handed, position = read(shape, position, consumers, True, window, most)
        seen += itertools.chain(*handed)
    seen += itertools.chain(*read(shape, position, 3, False, window)[0])
    assert sorted(seen) == list(range(sum(size for size, _ in shape)))


def test_a_state_forgets_earlier_consumers_once_their_rounds_are_behind_it():
    shape, position = [(10, True)] * 100, FRESH
    for consumers in (2, 3, 2, 4, 1):
        _, position = read(shape, position, consumers, True, 0, most=45)
    assert position.place.past == ()
    assert position.place.mark.row >= 500


def test_rounds_grow_when_the_first_blocks_were_tiny():
    pieces = stream([(1, True), (1, True), (100_000, True)], Mark())
    assert sum(1 for _ in iter(Dealer(pieces, 2, True, Place()).deal, None)) < 400


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: [state], TypeError, "not a list"),
        (lambda state: {}, ValueError, "Pass it back whole"),
        (lambda state: state | {"rows": 7}, ValueError, "has been changed"),
        (lambda state: state | {"place": object()}, ValueError, "has been changed"),
        (lambda state: state | {"version": 2}, ValueError, "Upgrade Sunglint"),
    ],
)
def test_a_malformed_state_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        from_state(change(to_state(FRESH, "ds")))
