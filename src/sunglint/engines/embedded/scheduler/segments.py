"""The ledger of the files that hold large objects.

Writing to pages that already exist is several times faster than to fresh ones, so a freed file
in shared memory is kept for a while and handed out again. Past the budget, files go on disk.
"""

from __future__ import annotations

from collections.abc import Callable

KEEP_SPARE_S = 2.0
_MOST_SPARES = 32


class Segments:
    def __init__(
        self, memory_dir: str, disk_dir: str, budget: int, delete: Callable[[str], None]
    ) -> None:
        self.budget = budget
        self.in_memory = 0
        self.on_disk = 0
        self._memory_prefix = f"{memory_dir}/m"
        self._disk_prefix = f"{disk_dir}/d"
        self._delete = delete
        self._sizes: dict[str, int] = {}
        self._spares: dict[str, tuple[int, float]] = {}
        """The size of each, and when it was freed; oldest first."""
        self._not_reusable: set[str] = set()
        self._made = 0

    def allocate(self, size: int, spill_above: int | None) -> str:
        self._made += 1
        room = self.budget if spill_above is None else min(self.budget, spill_above)
        if self.in_memory + size > room:
            path = f"{self._disk_prefix}{self._made}"
            self.on_disk += size
        else:
            path = self._take_spare(size) or f"{self._memory_prefix}{self._made}"
            self.in_memory += size
            while self.in_memory + sum(size for size, _ in self._spares.values()) > room:
                self._drop_oldest_spare()
        self._sizes[path] = size
        return path

    def is_on_disk(self, path: str) -> bool:
        return path.startswith(self._disk_prefix)

    def forbid_reuse(self, path: str) -> None:
        """A process that is no longer counted may still have it mapped."""
        self._not_reusable.add(path)

    def free(self, path: str, now: float) -> None:
        size = self._sizes.pop(path)
        in_memory = not self.is_on_disk(path)
        if in_memory:
            self.in_memory -= size
        else:
            self.on_disk -= size
        if in_memory and path not in self._not_reusable:
            self._spares[path] = size, now
            if len(self._spares) > _MOST_SPARES:
                self._drop_oldest_spare()
        else:
            self._not_reusable.discard(path)
            self._delete(path)

    def trim(self, now: float) -> bool:
        """Delete the spares that nobody has wanted. Return whether any remain."""
        while self._spares and next(iter(self._spares.values()))[1] + KEEP_SPARE_S <= now:
            self._drop_oldest_spare()
        return bool(self._spares)

    def _take_spare(self, size: int) -> str | None:
        similar = [path for path, (old, _) in self._spares.items() if size / 4 <= old <= size * 2]
        if not similar:
            return None
        path = min(similar, key=lambda path: abs(self._spares[path][0] - size))
        del self._spares[path]
        return path

    def _drop_oldest_spare(self) -> None:
        path = next(iter(self._spares))
        del self._spares[path]
        self._delete(path)
