"""A page of attempts in the order of a name, without sorting them all. Pure.

The counts tell which names a page holds. The attempts of one name are in order as they are stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from sunglint.history.events import Id
from sunglint.history.query import Query

_CHEAP_TO_SORT = 10_000


class _Stretch(Struct):
    definitions: list[Id]
    size: int
    needs_sorting: bool = False


def split(query: Query, tallies: Iterable[Any]) -> Iterator[tuple[Query, list[Id]]]:
    """Questions, each among some definitions, whose answers in turn are the page of `query`."""
    assert query.limit is not None
    assert query.order_by is not None
    as_stored = "-task_id" if query.order_by.startswith("-") else None
    skip, wanted = query.offset, query.limit
    for stretch in _stretches(tallies):
        if (taken := min(wanted, stretch.size - skip)) > 0:
            order_by = query.order_by if stretch.needs_sorting else as_stored
            part = structs.replace(query, order_by=order_by, offset=skip, limit=taken)
            yield part, stretch.definitions
            wanted -= taken
        skip = max(0, skip - stretch.size)


def _stretches(tallies: Iterable[Any]) -> list[_Stretch]:
    """Rare names share a stretch, because each stretch may cost a scan."""
    stretches: list[_Stretch] = []
    for _, same_name in itertools.groupby(tallies, key=lambda tally: tally[0]):
        _, definitions, sizes = zip(*same_name, strict=True)
        if stretches and (last := stretches[-1]).size + sum(sizes) <= _CHEAP_TO_SORT:
            last.definitions += definitions
            last.size += sum(sizes)
            last.needs_sorting = True
        else:
            stretches.append(_Stretch(list(definitions), sum(sizes)))
    return stretches
