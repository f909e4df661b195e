"""Turns values into their wire form and back, through the object store if they are large.

A large value is one file. It is written with `pwrite`, so a full tmpfs is an error that can be
handled rather than a SIGBUS. Readers map it copy-on-write: a stray write cannot reach the store.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import pickle
import resource
import threading
import weakref
from typing import TYPE_CHECKING, Any

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.pickling import INLINE_LIMIT, Pickler
from sunglint.engines.embedded.client.refs import Ref, stale_ref
from sunglint.exceptions import ObjectLostError, OutOfDiskError

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.engine import EmbeddedEngine

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""Types that plain `pickle` handles, and that can hide no ref."""

_ALIGNMENT = 64
_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530 of all kinds.
_SPILL_STEP = 2**16
"""Linux caches a disk file in pieces as large as the writes, up to 2 MB, and maps a whole piece for
one byte. A reader of short stretches of many files would hold many times what it read."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)


class _Mapping(mmap.mmap):
    """Every view keeps its mapping alive, and the mapping keeps the object."""

    ref: Ref


_mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


class Codec:
    """Thread-safe."""

    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine = engine
        self._local = threading.local()
        self._escaped: set[Ref] = set()

    def note_pickled(self, ref: Ref) -> None:
        if not self._engine.is_current:
            raise stale_ref()
        found: list[Ref] | None = getattr(self._local, "found", None)
        if found is not None:
            found.append(ref)
        elif ref not in self._escaped:
            # Pickled by hand, it may turn up anywhere at any time. So it is held for good, and
            # the node must know of it before another process can name it.
            self._escaped.add(ref)
            self._engine.ask(wire.Ping(0), type(None))

    def pickle(self, value: Any, keep: list[Ref]) -> tuple[Pickler, tuple[int, ...]]:
        """The refs inside are added to `keep`, which must outlive the sending of the result."""
        outer = getattr(self._local, "found", None)
        found: list[Ref] = []
        pickler = Pickler()
        try:
            self._local.found = found
            pickler.dump(value)
        finally:
            self._local.found = outer
        keep += found
        return pickler, tuple({ref._cell.id for ref in found}) if found else ()

    def pack(self, value: Any, keep: list[Ref], spill_above: int | None = None) -> wire.Data:
        if type(value) in ATOMS:
            data = pickle.dumps(value, 5)
            if len(data) <= INLINE_LIMIT:
                return data
            return self._store([memoryview(data)], (), [], spill_above)
        pickler, refs = self.pickle(value, keep)
        data = pickler.file.getvalue()
        if not (refs or pickler.buffers) and len(data) <= INLINE_LIMIT:
            return data
        parts = [memoryview(data), *(buffer.raw() for buffer in pickler.buffers)]
        if sum(map(len, parts)) <= INLINE_LIMIT:
            return wire.Packed(refs, tuple(map(bytes, parts)))
        writable = [i + 1 for i, buffer in enumerate(pickler.buffers) if buffer in pickler.writable]
        return self._store(parts, refs, writable, spill_above)

    def unpack(self, value: wire.Data, object_id: int = 0) -> Any:
        if isinstance(value, bytes):
            return pickle.loads(value)
        if value.segment is None:
            return pickle.loads(value.parts[0], buffers=value.parts[1:])
        whole = self._open(value, object_id)
        parts = [
            whole[offset : offset + size]
            if writable
            else whole[offset : offset + size].toreadonly()
            for offset, size, writable in value.spans
        ]
        return pickle.loads(parts[0], buffers=parts[1:])

    def abandon(self, value: wire.Data) -> None:
        """Give back the space of a packed value that will not be sent after all."""
        if isinstance(value, wire.Packed) and value.segment:
            self._engine.send(wire.Abandon(value.segment))

    def _store(
        self,
        parts: list[memoryview],
        refs: tuple[int, ...],
        writable: list[int],
        spill_above: int | None,
    ) -> wire.Packed:
        spans, size, is_writable = [], 0, set(writable)
        for index, part in enumerate(parts):
            size += -size % _ALIGNMENT
            spans.append((size, len(part), index in is_writable))
            size += len(part)
        while True:
            path = self._engine.ask(wire.Allocate(0, size, spill_above), str)
            try:
                _write(path, size, parts, spans, size if spill_above is None else _SPILL_STEP)
                return wire.Packed(refs, (), path, tuple(spans))
            except BaseException as error:
                self._engine.send(wire.Abandon(path))
                if not isinstance(error, OSError) or error.errno not in _NO_ROOM:
                    raise
                if spill_above == 0:
                    raise OutOfDiskError(
                        f"An object of {size / 1e6:,.1f} MB fits neither in shared memory nor in "
                        f"{os.path.dirname(path)}: {error.strerror}. Drop the refs that are no "
                        "longer needed, or set TMPDIR to a larger disk."
                    ) from None
                spill_above = 0

    def _open(self, value: wire.Packed, object_id: int) -> memoryview:
        assert value.segment is not None
        size = value.spans[-1][0] + value.spans[-1][1]
        try:
            file = open(value.segment, "rb")  # noqa: SIM115 - closed by the `with` below.
        except FileNotFoundError:
            if self._engine.connection.ended:
                self._engine.raise_ended()
            raise ObjectLostError(f"Something deleted the object in {value.segment}.") from None
        with file:
            if not _may_map():
                copy = bytearray(size)
                file.readinto(copy)
                return memoryview(copy)
            mapping = _Mapping(file.fileno(), size, access=mmap.ACCESS_COPY)
        if len(value.spans) > 1:  # Otherwise nothing will keep a view.
            mapping.ref = self._engine.table.borrow(object_id, 0)
            _mappings[id(mapping)] = mapping
        return memoryview(mapping)


def _write(
    path: str, size: int, parts: list[memoryview], spans: list[tuple[int, int, bool]], step: int
) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, size)
        for part, (offset, _, _) in zip(parts, spans, strict=True):
            written = 0
            while written < len(part):
                written += os.pwrite(descriptor, part[written : written + step], offset + written)
    finally:
        os.close(descriptor)


def _may_map() -> bool:
    """Each mapping keeps a descriptor open. Leave the program at least half of what it may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and len(_mappings) >= soft // 2:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft * 2, hard))
            soft *= 2
        if len(_mappings) >= soft // 2:
            return False
    return len(_mappings) < _MOST_MAPPINGS


def _protect_inherited_views() -> None:
    # A forked child has these mappings too, and nobody counts its views.
    for mapping in list(_mappings.values()):
        mapping.ref._engine.table.inherited.append(mapping.ref._cell.id)


os.register_at_fork(before=_protect_inherited_views)
