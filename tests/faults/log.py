"""The faults that were made, and when. An error needs one of them as its excuse."""

import contextlib
import math
import time
from dataclasses import dataclass

ANY_WORKER = "kill any worker"
"""Its victim's role is not known, so it is an excuse for whatever a death may cause."""


@dataclass
class Entry:
    kind: str
    victim: str
    began: float
    ended: float = math.inf


class FaultLog:
    def __init__(self, path):
        self.entries = []
        self._path, self._start = path, time.monotonic()

    @contextlib.contextmanager
    def during(self, kind, victim):
        self.entries.append(entry := Entry(kind, victim, time.monotonic()))
        self.write(f"{len(self.entries)}. {kind}: {victim}")
        try:
            yield
        finally:
            entry.ended = time.monotonic()

    def write(self, text):
        with self._path.open("a") as file:
            print(f"{time.monotonic() - self._start:8.2f} s  {text}", file=file)

    def has(self, kinds, began, ended):
        """Whether a fault of one of these kinds was under way at some moment between the two."""
        return any(e.kind in kinds and e.began <= ended and began <= e.ended for e in self.entries)
