"""A run's folder: its checkpoints and their index.

    run.json         the format version and the index, replaced atomically
    journal.jsonl    the story of the run (`_journal.py`)
    <checkpoint>/    complete from the moment that it has its name
    .upload-*/       a checkpoint that the ranks are still writing
    .replaced-N/     checkpoint N, while a newer one takes over its name
    .lock            held by the live run

A checkpoint exists once the index lists it, and is deleted only after the index has dropped it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import shutil
from datetime import datetime
from typing import NamedTuple

import msgspec

from sunglint.train import _files
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._config import CheckpointConfig
from sunglint.train._metrics import Metrics, score, storable
from sunglint.train._policies import checkpoints_to_keep

logger = logging.getLogger("sunglint.train")

FORMAT = 1
INDEX = "run.json"
JOURNAL = "journal.jsonl"
_RAYS_INDEX = "checkpoint_manager_snapshot.json"
_SCRATCH = (".upload-", ".replaced-", ".partial-")


class Entry(msgspec.Struct, frozen=True):
    number: int
    """Rises with each checkpoint of the run."""
    name: str
    metrics: Metrics


class StoredCheckpoint(NamedTuple):
    entry: Entry
    path: str


def read_index(folder: str) -> list[StoredCheckpoint]:
    """The run's checkpoints, worst first. One whose folder is gone is left out, with a warning."""
    path = os.path.join(folder, INDEX)
    with open(path, "rb") as file:
        text = file.read()
    try:
        index = json.loads(text)
        if (version := index["format"]) == FORMAT:
            entries = msgspec.convert(index["checkpoints"], list[Entry])
            for entry in entries:
                _files.check_folder_name(entry.name, "A checkpoint's name")
    except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is damaged, or is not a run's index: {error!r}") from None
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version!r}, and this version of Sunglint reads format {FORMAT}. "
            "Upgrade Sunglint, or give the run another name."
        )
    found = []
    for entry in entries:
        places = (_replaced(folder, entry), os.path.join(folder, entry.name))
        if place := next(filter(os.path.isdir, places), None):
            found.append(StoredCheckpoint(entry, place))
        else:
            logger.warning("The checkpoint %s is missing, and is skipped.", places[-1])
    return found


def _replaced(folder: str, entry: Entry) -> str:
    return os.path.join(folder, f".replaced-{entry.number}")


class RunFolder:
    """The one writer of a run's folder, from its making until `close`."""

    def __init__(self, path: str, config: CheckpointConfig) -> None:
        self.path = path
        self._config = config
        self._entries: list[Entry] = []
        """Worst first."""
        self._warned_of_score = False
        os.makedirs(path, exist_ok=True)
        self._lock = os.open(os.path.join(path, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take_lock()
            self._recover()
        except BaseException:
            os.close(self._lock)
            raise

    def close(self) -> None:
        # Closing alone would leave the lock with any process that was forked meanwhile.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)

    @property
    def checkpoints(self) -> list[StoredCheckpoint]:
        return [StoredCheckpoint(entry, self._place(entry.name)) for entry in self._entries]

    @property
    def latest(self) -> Checkpoint | None:
        newest = max(self._entries, key=lambda entry: entry.number, default=None)
        return None if newest is None else Checkpoint(self._place(newest.name))

    def new_upload(self) -> str:
        """Make an empty folder for the ranks to copy their files into."""
        path = self._place(f".upload-{os.urandom(8).hex()}")
        os.mkdir(path)
        return path

    def commit(self, upload: str, name: str | None, metrics: Metrics) -> Checkpoint:
        """Make a finished upload the latest checkpoint, and delete those that it displaces."""
        name = name or f"checkpoint_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
        if name in (INDEX, JOURNAL):
            raise ValueError(f"checkpoint_dir_name cannot be {name!r}: the run uses that name.")
        self._check_score(metrics)
        target = self._place(name)
        number = max((entry.number for entry in self._entries), default=0) + 1
        others = sorted((e for e in self._entries if e.name != name), key=lambda e: e.number)
        candidates = [*others, Entry(number, name, metrics)]
        positions = checkpoints_to_keep([entry.metrics for entry in candidates], self._config)
        kept = [candidates[position] for position in positions]
        kept_names = {entry.name for entry in kept}
        displaced = [self._place(entry.name) for entry in others if entry.name not in kept_names]

        for namesake in self._entries:
            if namesake.name == name and os.path.isdir(target):
                displaced.append(_replaced(self.path, namesake))
                os.rename(target, displaced[-1])
        if os.path.exists(target):
            # It is no checkpoint of ours, so its files are not ours to delete.
            _files.copy_folder(upload, target)
            displaced.append(upload)
        else:
            os.rename(upload, target)
        self._write_index(kept)
        for path in displaced:
            shutil.rmtree(path, ignore_errors=True)
        return Checkpoint(target)

    def tidy(self) -> None:
        """Undo a commit that was cut short, and remove unfinished uploads."""
        if os.path.exists(self._place(INDEX)):
            # The index on disk decides, since an interrupt may have come just after its writing.
            in_memory = {entry.number: entry for entry in self._entries}
            stored = read_index(self.path)
            self._entries = [in_memory.get(entry.number, entry) for entry, _ in stored]
            for entry, path in stored:
                if path != (home := self._place(entry.name)):
                    shutil.rmtree(home, ignore_errors=True)
                    os.rename(path, home)
        for name in os.listdir(self.path):
            if name.startswith(_SCRATCH):
                if os.path.isdir(path := self._place(name)):
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    os.remove(path)

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another live run is using {self.path}. Wait for it, or choose another name."
            ) from None
        except OSError as error:
            # Some network filesystems have no locks.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise

    def _recover(self) -> None:
        if not os.path.exists(self._place(INDEX)):
            if os.path.exists(self._place(_RAYS_INDEX)):
                raise ValueError(
                    f"{self.path} holds a run of Ray Train, which Sunglint cannot resume. "
                    "Choose another name, and load its checkpoint in the training loop."
                )
            self._write_index([])
        self.tidy()

    def _write_index(self, entries: list[Entry]) -> None:
        listed = [
            {"number": entry.number, "name": entry.name, "metrics": storable(entry.metrics)}
            for entry in entries
        ]
        with _files.replacing(self._place(INDEX)) as file:
            file.write(json.dumps({"format": FORMAT, "checkpoints": listed}).encode())
        self._entries = entries
        _files.sync_folder(self.path)

    def _check_score(self, metrics: Metrics) -> None:
        attribute = self._config.checkpoint_score_attribute
        if attribute and score(metrics, attribute) is None and not self._warned_of_score:
            self._warned_of_score = True
            logger.warning(
                "checkpoint_score_attribute is %r, but a checkpoint was reported with no such "
                "number, and ranks below those that have one. Its metrics are %s.",
                attribute,
                list(metrics),
            )

    def _place(self, name: str) -> str:
        return os.path.join(self.path, name)
