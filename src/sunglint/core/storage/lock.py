"""Keeps a second live run out of a folder, and lets one in as soon as the first is dead.

Locally that is `flock`. Elsewhere it is a lease, which needs only that a listing shows every
finished write:

- A holder rewrites `.leases/<generation>-<id>` every few seconds, and marks it when it leaves.
- A newcomer waits until the highest generation is free: marked, or its process is gone, or it has
  stopped changing. No two machines' clocks are compared.
- It then writes the next generation and lists the leases. It withdraws if it has a rival.
- A holder lists them before each commit, so one that was only frozen stops there.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import socket
import threading
import time
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from sunglint.core.storage.location import Location

logger = logging.getLogger("sunglint")

RENEW_S = 2.0
EXPIRE_S = 10.0
_CLOCKS_DIFFER_S = 60.0
_LOCK, _LEASES = ".lock", ".leases"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


class LockLostError(RuntimeError):
    """The folder is no longer its holder's: it was deleted, or another run has taken it over."""


class Lock(Protocol):
    def confirm(self) -> None:
        """Raise `LockLostError` unless the folder is still held."""

    def release(self) -> None: ...


def take_lock(folder: Location) -> Lock:
    if folder.is_local:
        try:
            return _FileLock(folder)
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # Some network filesystems have none.
                raise
    return _Lease(folder)


def is_live(folder: Location) -> bool:
    """Whether a run holds the folder now. This neither waits nor writes."""
    if folder.is_local:
        with contextlib.suppress(OSError), open((folder / _LOCK).path, "rb") as file:
            if not _try_flock(file.fileno(), fcntl.LOCK_SH):
                return True
    leases = folder / _LEASES
    recently = time.time() - EXPIRE_S - _CLOCKS_DIFFER_S
    holders = _holders(leases, _generations(leases)).values()
    return any(each.renewed_at > recently for each in holders)


def _in_use(folder: Location, where: str = "") -> RuntimeError:
    return RuntimeError(
        f"Another live run{where} is using {folder}. Wait for it, or choose another name."
    )


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


_held: set[int] = set()


def _disown() -> None:
    """A forked child must not keep the lock after its parent has been killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_disown)


class _FileLock:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._descriptor = os.open((folder / _LOCK).path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self._descriptor)
        try:
            deadline = time.monotonic() + EXPIRE_S
            while not _try_flock(self._descriptor, fcntl.LOCK_EX):
                # If it can be shared, then it was only `is_live` that held it, for a moment.
                if not _try_flock(self._descriptor, fcntl.LOCK_SH) or time.monotonic() > deadline:
                    raise _in_use(folder)
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                time.sleep(0.001)
        except BaseException:
            self.release()
            raise

    def confirm(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat((self._folder / _LOCK).path), os.fstat(self._descriptor)):
                return
        raise LockLostError(f"{self._folder} was deleted or moved while this run was using it.")

    def release(self) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
        self._descriptor = -1


class _Holder(msgspec.Struct, frozen=True):
    host: str
    machine: str
    pid: int
    started_at: float
    renewed_at: float
    released: bool = False

    def is_gone(self) -> bool:
        """Whether that is certain."""
        if self.released or self.machine != _machine():
            return self.released
        try:
            process = psutil.Process(self.pid)
            is_another = abs(_started_at(process) - self.started_at) > 2
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def _started_at(process: psutil.Process) -> float:
    """Counted from the boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    """The same for two processes only if they mean the same by a pid."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time()}"


def _generations(leases: Location) -> dict[str, int]:
    numbers = {name: name.partition("-")[0] for name in leases.names()}
    return {name: int(number) for name, number in numbers.items() if number.isdecimal()}


def _holders(leases: Location, generations: dict[str, int]) -> dict[str, _Holder]:
    """Those of the highest generation that may be alive."""
    holders, highest = {}, max(generations.values(), default=0)
    for name in (name for name, number in generations.items() if number == highest):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            holder = msgspec.json.decode((leases / name).read(), type=_Holder)
            if not holder.is_gone():
                holders[name] = holder
    return holders


class _Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._leases = folder, folder / _LEASES
        self._leases.make_folder()
        earlier = _generations(self._leases)
        self._outwait(earlier)
        self._generation = max(earlier.values(), default=0) + 1
        self._file = self._leases / f"{self._generation}-{os.urandom(8).hex()}"
        self._write()
        rivals = [n for n in _generations(self._leases).values() if n >= self._generation]
        if len(rivals) > 1:
            self._file.remove()
            raise _in_use(folder, ", which began at the same moment,")
        for name in earlier:
            (self._leases / name).remove()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="sunglint-lease", daemon=True)
        self._renewer.start()

    def confirm(self) -> None:
        if max(_generations(self._leases).values(), default=0) > self._generation:
            raise LockLostError(
                f"Another run has taken {self._folder} over, because this one was silent there "
                f"for {EXPIRE_S:g} s. This one stops, to leave the other's checkpoints alone."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        # The file stays, so that generations never start again. Unmarked, it expires.
        with contextlib.suppress(Exception):
            self._write(released=True)

    def _outwait(self, generations: dict[str, int]) -> None:
        if not (holders := _holders(self._leases, generations)):
            return
        holder = next(iter(holders.values()))
        in_use = _in_use(self._folder, f" (process {holder.pid} on {holder.host})")
        # A living process's lease expires too: the store may have been out of reach as it left.
        if holder.machine == _machine():
            if time.time() - holder.renewed_at < EXPIRE_S:
                raise in_use
            return
        logger.warning(
            "%s was last used on %s. Waiting up to %g s to see whether that run is alive.",
            *(self._folder, holder.host, EXPIRE_S),
        )
        deadline = time.monotonic() + EXPIRE_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 2)  # A store has no way to wake us.
            if not (now := _holders(self._leases, generations)):
                return
            if now != holders:
                raise in_use

    def _renew(self) -> None:
        while not self._released.wait(RENEW_S):
            # If the store stays out of reach, the next checkpoint says so.
            with contextlib.suppress(Exception):
                self._write()

    def _write(self, released: bool = False) -> None:
        process = psutil.Process()
        where = socket.gethostname(), _machine(), process.pid, _started_at(process)
        self._file.write(msgspec.json.encode(_Holder(*where, time.time(), released)))
