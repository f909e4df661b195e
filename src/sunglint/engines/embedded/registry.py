"""The list of this user's running sessions on this machine: one small file each."""

from __future__ import annotations

import contextlib
import os

import msgspec
from msgspec import Struct

from sunglint.history.home import make_private_dir, state_dir

SCHEME = "sunglint://"


class Listing(Struct, frozen=True):
    name: str
    address: str
    persistent: bool
    """It was started by `sunglint start`."""
    started_at: float


def folder() -> str:
    """Not in the default state folder, which may be read-only or shared with other machines."""
    if os.environ.get("SUNGLINT_HOME"):
        return os.path.join(state_dir(), "running")
    return f"/tmp/sunglint-running-{os.geteuid()}"


def add(registry: str, listing: Listing) -> None:
    # If this fails, the session still runs, and can be joined by its address.
    with contextlib.suppress(OSError):
        make_private_dir(registry)
        _check_owner(registry)
        with open(os.path.join(registry, listing.name), "wb") as file:
            file.write(msgspec.json.encode(listing))


def running() -> list[Listing]:
    """The sessions that may be alive: those of `sunglint start` first, then the newest."""
    registry = folder()
    try:
        _check_owner(registry)
        found = [_read(registry, name) for name in os.listdir(registry)]
    except OSError:
        return []
    listings = [listing for listing in found if listing and _has_socket(listing)]
    return sorted(listings, key=lambda each: (each.persistent, each.started_at), reverse=True)


def _check_owner(registry: str) -> None:
    if os.lstat(registry).st_uid != os.geteuid():
        raise PermissionError(f"{registry} belongs to another user.")


def _read(registry: str, name: str) -> Listing | None:
    try:
        with open(os.path.join(registry, name), "rb") as file:
            return msgspec.json.decode(file.read(), type=Listing)
    except (OSError, msgspec.DecodeError):
        return None


def _has_socket(listing: Listing) -> bool:
    return os.path.exists(listing.address.removeprefix(SCHEME))
