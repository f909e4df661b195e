"""Gets a rank's checkpoints into the run's folder, in order, now or on a side thread."""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import add_note
from sunglint.train._storage.layout import Storage, Upload
from sunglint.train._worker.report_types import CheckpointUploadMode

logger = logging.getLogger("sunglint.train")

UploadFn = Callable[[Checkpoint, str], Checkpoint]


class Shipment(NamedTuple):
    """A reported checkpoint, and how the user wants it stored."""

    checkpoint: Checkpoint
    mode: CheckpointUploadMode
    function: UploadFn | None
    delete_after: bool

    @property
    def in_place(self) -> bool:
        return self.function is not None or self.mode is CheckpointUploadMode.NO_UPLOAD

    def check(self, storage: Storage) -> str | None:
        """Raise if it cannot be stored. If it is stored already, return its name."""
        if self.mode is CheckpointUploadMode.NO_UPLOAD:
            name = storage.name_of(self.checkpoint)
            self.checkpoint._require_folder()
            return name
        if self.function is None:  # The user's function may take a folder that it has yet to fill.
            storage.check_source(self.checkpoint)
        return None

    def prepare(self, storage: Storage, upload: Upload) -> Callable[[], str]:
        """Return the transfer, which gives the name of the checkpoint that it has added to."""
        if self.mode is CheckpointUploadMode.NO_UPLOAD:
            return functools.partial(storage.name_of, self.checkpoint)
        if self.function is not None:
            return functools.partial(self._call, self.function, storage, upload)
        if self.mode is CheckpointUploadMode.ASYNC:
            files = self.checkpoint._location.tree()
            return functools.partial(self._copy_unchanged, files, storage, upload)
        return functools.partial(self._copy, storage, upload)

    def finish(self, storage: Storage) -> None:
        """Only after the commit, since another rank may be copying the same folder until then."""
        if self.delete_after:
            try:
                storage.delete_source(self.checkpoint)
            except OSError as error:
                logger.warning("%s is stored, but cannot be deleted: %s", self.checkpoint, error)

    def _copy(self, storage: Storage, upload: Upload) -> str:
        storage.upload(self.checkpoint, upload)
        return upload.name

    def _copy_unchanged(
        self, files: dict[str, int | None], storage: Storage, upload: Upload
    ) -> str:
        """A folder that loses files while it is copied would be stored as if it were whole."""
        advice = (
            "With CheckpointUploadMode.ASYNC, a checkpoint's files must stay until they are "
            "uploaded. Give each a folder of its own, from tempfile.mkdtemp(): it is deleted then."
        )
        try:
            self._copy(storage, upload)
            now = self.checkpoint._location.tree()
        except FileNotFoundError as error:
            add_note(error, advice)
            raise
        if not files.items() <= now.items():
            raise RuntimeError(f"{self.checkpoint.path} changed during its upload. {advice}")
        return upload.name

    def _call(self, function: UploadFn, storage: Storage, upload: Upload) -> str:
        stored = function(self.checkpoint, upload.name)
        if not isinstance(stored, Checkpoint):
            raise ValueError(f"checkpoint_upload_fn must return a Checkpoint, not {stored!r}.")
        name = storage.name_of(stored)
        stored._require_folder()
        return name


class Background:
    """Runs jobs in order, on a thread that lasts while there are any. A failure stops them."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self.thread: threading.Thread | None = None
        self._on_failure = on_failure
        self._jobs: deque[Callable[[], None]] = deque()
        """The first is the one that is running, or has failed."""
        self._changed = threading.Condition()
        self._abandoned = False

    def add(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                self.thread = threading.Thread(target=self._work, name="train-upload", daemon=True)
                self.thread.start()

    def wait(self) -> bool:
        """Whether all jobs were done. After a failure, this waits for the end of the worker."""
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs or self._abandoned)
            return not self._jobs

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def _work(self) -> None:
        while not self._abandoned:
            try:
                self._jobs[0]()
            except Exception as error:
                self._on_failure(error)
                return
            except BaseException as exit:
                self._on_failure(RuntimeError(f"An upload ended with {exit!r}."))
                return
            with self._changed:
                self._jobs.popleft()
                if not self._jobs:
                    self.thread = None
                    self._changed.notify_all()
                    return
