"""A value on disk that can be replaced while the disk is full, and survives a kill at any moment.

Two files take turns. Each is overwritten in place, in room that was taken while there was some. A
file's serial number is cleared before its value is written, and set afterwards.
"""

from __future__ import annotations

import contextlib
import os
import struct
from typing import BinaryIO

_HEAD = struct.Struct("<QQ")
"""The serial number, which is 0 unless the value is whole, and the value's size."""
_LEAST_ROOM = 2**18


class TwinFiles:
    def __init__(self, path: str) -> None:
        self._paths = f"{path}.0", f"{path}.1"
        self._serial = 0

    def read(self) -> bytes | None:
        """The latest value. Call it before the first `write`."""
        value = None
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError, struct.error), open(path, "rb") as file:
                serial, size = _HEAD.unpack(file.read(_HEAD.size))
                if serial > self._serial:
                    self._serial, value = serial, file.read(size)
        return value

    def write(self, value: bytes) -> None:
        serial = self._serial + 1
        with _open(self._paths[serial % 2]) as file:
            file.write(_HEAD.pack(0, 0) + value)
            file.seek(0)
            file.write(_HEAD.pack(serial, len(value)))
        self._serial = serial
        for path in self._paths:
            with contextlib.suppress(OSError), open(path, "ab") as file:
                if file.tell() < max(_LEAST_ROOM, 2 * len(value)):
                    file.write(bytes(max(_LEAST_ROOM, 4 * len(value)) - file.tell()))

    def clear(self) -> None:
        """Forget the value, the older one first, and keep the room."""
        for serial in (self._serial + 1, self._serial):
            with contextlib.suppress(OSError), _open(self._paths[serial % 2]) as file:
                file.write(_HEAD.pack(0, 0))


def _open(path: str) -> BinaryIO:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
