"""The index of a run's checkpoints, as it is stored.

`run.json` is replaced atomically, and that is the moment at which any change happens. So that
replacing it stays cheap in a long run, older entries move out to pages, which `run.json` names.
A page is never changed: a copy under a new name takes its place.

Readers ignore the keys that they don't know. `format` rises only if that would mislead them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from sunglint.core.storage import local_files
from sunglint.core.storage.location import Location
from sunglint.train._storage.layout import INDEX, STAGING, check_checkpoint_name
from sunglint.train._storage.metric_values import Metrics

FORMAT = 1
PAGE = ".index-"
PAGE_ENTRIES = 32
_OWN_NAME = re.compile(rf"({re.escape(STAGING)}|{re.escape(PAGE)})[ -.0-~]{{1,200}}")
"""The rest is printable ASCII, without a slash."""

T = TypeVar("T")

LATEST_TIME = 2e11
"""In Unix seconds. Dates end soon after."""
_Time = Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Ranking(msgspec.Struct, frozen=True):
    metric: str
    order: Literal["max", "min"]


class ValidationRequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a report lays over the trainer's settings for validation."""

    fn_kwargs: dict[str, Any] = {}
    timeout_s: float | None = None


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    """Rises with each checkpoint of the run."""
    name: str
    """Its folder, relative to the run's."""
    metrics: Metrics
    at: _Time | None = None
    files: _Count = 0
    size: _Count = 0
    """A folder with fewer files or bytes than were committed is not whole."""
    status: str = "COMMITTED"
    """The name of a ReportedCheckpointStatus."""
    staged: str | None = None
    """Where its files are, for as long as that folder exists. Only the latest can have one."""
    validation: ValidationRequest | None = None
    """Set for as long as the status is PENDING_VALIDATION."""
    reason: str | None = None
    """Why its validation failed or timed out."""

    def __post_init__(self) -> None:
        check_checkpoint_name(self.name, "A checkpoint's name")
        if self.staged is not None and not _OWN_NAME.fullmatch(self.staged):
            raise ValueError(f"{self.staged!r} is not a staging folder.")


_Page = Annotated[list[Entry], msgspec.Meta(min_length=1)]


class _Stored(msgspec.Struct):
    checkpoints: list[Entry]
    pages: list[str] = []
    ranking: Ranking | None = None
    discard: list[str] = []
    writing: list[str] = []

    def __post_init__(self) -> None:
        # These get deleted, so none may lead out of the run's folder.
        for name in (*self.pages, *self.discard, *self.writing):
            if not _OWN_NAME.fullmatch(name):
                check_checkpoint_name(name, "A name in the index")
        for name in self.pages:
            if not name.startswith(PAGE):
                raise ValueError(f"{name!r} is not a page")


@dataclass(frozen=True)
class Index:
    recent: list[Entry] = field(default_factory=list)
    pages: dict[str, list[Entry]] = field(default_factory=dict)
    """Oldest first, like `recent`, which follows them."""
    ranking: Ranking | None = None
    discard: frozenset[str] = frozenset()
    """The folders of pruned checkpoints, which may not have been deleted yet."""
    writing: frozenset[str] = frozenset()
    """Folders on a store that uploads are filling. The next writer deletes both kinds."""
    rays_order: tuple[Entry, ...] = ()
    """Worst first. Ray stores this in place of a ranking."""

    def __iter__(self) -> Iterator[Entry]:
        for page in (*self.pages.values(), self.recent):
            yield from page

    @property
    def latest(self) -> Entry | None:
        last = self.recent or next(reversed(self.pages.values()), [])
        return last[-1] if last else None

    def without(self, numbers: Collection[int]) -> Index:
        if not numbers:
            return self
        pages = {}
        for name, page in self.pages.items():
            if kept := [entry for entry in page if entry.number not in numbers]:
                pages[name if len(kept) == len(page) else _page_name()] = kept
        recent = [entry for entry in self.recent if entry.number not in numbers]
        return replace(self, recent=recent, pages=pages)

    def updated(self, entry: Entry) -> Index:
        """With `entry` in place of the one that has its number."""

        def swapped(page: list[Entry]) -> list[Entry]:
            return [entry if each.number == entry.number else each for each in page]

        pages = {}
        for name, page in self.pages.items():
            is_changed = page[0].number <= entry.number <= page[-1].number
            pages[_page_name() if is_changed else name] = swapped(page) if is_changed else page
        return replace(self, recent=swapped(self.recent), pages=pages)

    def settled(self) -> Index:
        """With the latest checkpoint's files under its name."""
        latest = msgspec.structs.replace(self.recent[-1], staged=None)
        return replace(self, recent=[*self.recent[:-1], latest])

    def plus(self, entry: Entry) -> Index:
        if len(self.recent) < PAGE_ENTRIES:
            return replace(self, recent=[*self.recent, entry])
        return replace(self, recent=[entry], pages={**self.pages, _page_name(): self.recent})


def _page_name() -> str:
    return f"{PAGE}{os.urandom(8).hex()}.json"


def write_index(folder: Location, index: Index, previous: Index) -> None:
    for name in index.pages.keys() - previous.pages.keys():
        (folder / name).write(_encode(index.pages[name]))
        if folder.is_local:
            local_files.sync(folder.path)
    stored = {
        "format": FORMAT,
        "ranking": index.ranking,
        "pages": list(index.pages),
        "checkpoints": index.recent,
        "discard": sorted(index.discard),
        "writing": sorted(index.writing),
    }
    (folder / INDEX).write(_encode(stored))


def read_index(folder: Location) -> Index:
    file = folder / INDEX
    text = file.read()
    while True:
        version = decode(file, text, _Versioned).format
        if version != FORMAT:
            raise ValueError(
                f"{file} has format {version!r}, and this version of Sunglint reads format "
                f"{FORMAT}. Upgrade Sunglint, or give the run another name."
            )
        stored = decode(file, text, _Stored)
        try:
            pages = {name: _read_page(folder / name) for name in stored.pages}
        except FileNotFoundError as error:
            if text == (text := file.read()):  # Otherwise a live run has just replaced the page.
                raise ValueError(f"{file} is damaged: a page of it is missing. {error}") from None
        else:
            discard, writing = frozenset(stored.discard), frozenset(stored.writing)
            return Index(stored.checkpoints, pages, stored.ranking, discard, writing)


def _read_page(file: Location) -> list[Entry]:
    return decode(file, file.read(), _Page)


class _Versioned(msgspec.Struct):
    format: int


def decode(file: Location, text: bytes, shape: type[T]) -> T:
    try:
        # Unlike msgspec, `json` reads and writes NaN and Infinity.
        return msgspec.convert(json.loads(text), shape)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(
            f"{file} is damaged, or is not a run's index: {error}. "
            "Restore it, or give the run another name."
        ) from None


def _encode(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value)).encode() + b"\n"
