"""The list of this user's running sessions: one small file each in the state folder."""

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
    return os.path.join(state_dir(), "running")


def add(registry: str, listing: Listing) -> None:
    # With a read-only home, the session still runs, and can be joined by its address.
    with contextlib.suppress(OSError):
        make_private_dir(registry)
        with open(os.path.join(registry, listing.name), "wb") as file:
            file.write(msgspec.json.encode(listing))


def running() -> list[Listing]:
    """The sessions that may be alive: those of `sunglint start` first, then the newest."""
    registry, listings = folder(), []
    with contextlib.suppress(OSError):
        for name in os.listdir(registry):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                with open(os.path.join(registry, name), "rb") as file:
                    listing = msgspec.json.decode(file.read(), type=Listing)
                # A home folder may be shared with other machines, whose listings must stay.
                if os.path.exists(listing.address.removeprefix(SCHEME)):
                    listings.append(listing)
    return sorted(listings, key=lambda each: (each.persistent, each.started_at), reverse=True)
