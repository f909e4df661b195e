"""The CPUs that this process runs on without holding them, for the work that it starts to share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

_borrowed_cpus = 0.0


def borrowed_cpus() -> float:
    return _borrowed_cpus


@contextlib.contextmanager
def borrowing(cpus: float) -> Iterator[None]:
    global _borrowed_cpus
    before, _borrowed_cpus = _borrowed_cpus, cpus
    try:
        yield
    finally:
        _borrowed_cpus = before
