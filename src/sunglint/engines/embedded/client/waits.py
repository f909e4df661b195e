"""`get` and `wait`, at a cost that does not grow with the square of the number of refs."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.refs import Ref, stale_ref
from sunglint.exceptions import GetTimeoutError

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.engine import EmbeddedEngine
    from sunglint.engines.embedded.client.table import Cell


def get(engine: EmbeddedEngine, refs: Sequence[Ref], timeout: float | None) -> list[Any]:
    if len(refs) == 1:
        ref = refs[0]
        if type(ref) is not Ref or ref._engine is not engine:
            raise stale_ref()
        cell = ref._cell
        if cell.value is None:
            if engine.table.unwatched:
                _fetch(engine, refs, timeout)
            if not engine.block_until(lambda: cell.value is not None, timeout):
                raise GetTimeoutError(f"get() timed out after {timeout:g} s.")
        return [pickle.loads(value) if type(value := cell.value) is bytes else engine.load(ref)]

    _check_session(engine, refs)
    _fetch(engine, refs, timeout)
    table, cells = engine.table, [ref._cell for ref in refs]
    ready, errors_checked, failed = 0, -1 if table.error_arrivals else 0, False

    def all_ready_or_one_failed() -> bool:
        nonlocal ready, errors_checked, failed
        position = ready
        while position < len(cells) and cells[position].value is not None:
            position += 1
        ready = position
        if position < len(cells) and errors_checked != (arrivals := table.error_arrivals):
            failed = failed or any(map(_has_failed, cells))
            errors_checked = arrivals
        return failed or position == len(cells)

    if not engine.block_until(all_ready_or_one_failed, timeout):
        missing = sum(cell.value is None for cell in cells)
        raise GetTimeoutError(
            f"get() timed out after {timeout:g} s, with {missing} of {len(refs)} values not ready."
        )
    if table.error_arrivals and (broken := [r for r in refs if _has_failed(r._cell)]):
        # The caller has learnt that this batch failed; the other errors are no news.
        table.errors_seen.extend(ref._cell.id for ref in broken)
        engine.load(broken[0])
    return list(map(engine.load, refs))


def wait(engine: EmbeddedEngine, refs: list[Any], count: int, timeout: float | None) -> list[int]:
    def first_ready() -> list[int]:
        return list(islice((i for i, ref in enumerate(refs) if ref._is_ready()), count))

    _check_session(engine, refs[:count])
    table = engine.table
    rescan_at = table.arrivals
    found = first_ready()
    if len(found) == count:
        return found
    _check_session(engine, refs)
    _fetch(engine, refs, timeout)
    rescan_at += count - len(found)

    def enough_ready() -> bool:
        nonlocal rescan_at
        arrivals = table.arrivals
        if arrivals < rescan_at:
            return False
        short = count - len(first_ready())
        if short:
            rescan_at = arrivals + short
        return not short

    engine.block_until(enough_ready, timeout)
    return first_ready()


def _has_failed(cell: Cell) -> bool:
    return isinstance(cell.value, wire.Error)


def _fetch(engine: EmbeddedEngine, refs: Sequence[Any], timeout: float | None) -> None:
    """Ask for borrowed values. Those that exist must be seen even with the shortest timeout."""
    if engine.table.unwatched and engine.watch(refs) and timeout is not None:
        engine.ask(wire.Ping(0), type(None))


def _check_session(engine: EmbeddedEngine, refs: Sequence[Any]) -> None:
    try:
        if all(ref._engine is engine for ref in refs):
            return
    except AttributeError:
        pass
    raise stale_ref()
