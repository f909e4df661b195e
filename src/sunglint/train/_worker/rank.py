"""One rank's part in one attempt: its side of each call to the controller."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._datasets import WorkerDatasets
from sunglint.train._errors import add_note
from sunglint.train._faults import stamp
from sunglint.train._hooks.manager import CallbackManager
from sunglint.train._storage.layout import Storage, Upload
from sunglint.train._worker.lines import Lines, RunEnded
from sunglint.train._worker.messages import (
    Answer,
    Ask,
    Line,
    Meet,
    Note,
    Proceed,
    Reply,
    Report,
    Uploaded,
)
from sunglint.train._worker.uploads import Background, Shipment
from sunglint.train.callback import TrainContextCallback

if TYPE_CHECKING:
    from sunglint.train._worker.context import TrainContext


class Rank:
    def __init__(
        self,
        context: TrainContext,
        storage: Storage,
        checkpoint: Checkpoint | None,
        callbacks: CallbackManager,
        can_validate: bool,
    ) -> None:
        self.context = context
        self.storage = storage
        self.checkpoint = checkpoint
        self.callbacks = callbacks
        self.can_validate = can_validate
        self.datasets = WorkerDatasets()
        self.lines = Lines()
        self.uploads = Background(self._fail_from_background)
        self._pid = os.getpid()
        self._is_training = False
        # Reentrant, so that a call from a signal handler is refused, and does not deadlock.
        self._calling = threading.RLock()
        self._unfinished: str | None = None
        self._interruption: BaseException | None = None
        self._step_began = 0.0
        self._commits = 0
        self._noting_commit = threading.Lock()

    def begin(self) -> None:
        self._is_training, self._step_began = True, time.monotonic()

    def finish(self) -> None:
        """The loop has returned. Wait until what it reported is stored."""
        if self._interruption is not None:
            raise self._out_of_step()
        if not self.uploads.wait():
            raise RunEnded

    def close(self) -> None:
        self.lines.close()
        self.uploads.abandon()

    def report(self, report: Report, shipment: Shipment | None) -> None:
        step_s = time.monotonic() - self._step_began
        report = report._replace(step_s=step_s)
        if shipment is not None:
            report = report._replace(
                has_checkpoint=True,
                in_place=shipment.in_place,
                stored_as=shipment.check(self.storage),
            )
        with self._call("report()"), self.callbacks.around(TrainContextCallback.on_report):
            with self.callbacks.around(TrainContextCallback.on_checkpoint_sync):
                reply = self.lines.ask(Line.CALLS, report)
            if isinstance(reply, Upload):
                assert shipment is not None
                job = functools.partial(
                    self._upload, shipment, shipment.prepare(self.storage, reply)
                )
                if report.in_background:
                    self.uploads.add(job)
                elif self.uploads.wait():
                    job()
                else:
                    raise RunEnded
            else:
                self._proceed(reply)
        self._step_began = time.monotonic()

    def ask(self, caller: str, message: Meet | Ask | Note) -> Any:
        with self._call(caller):
            reply = self.lines.ask(Line.CALLS, message)
        assert isinstance(reply, Answer)
        return reply.value

    def _upload(self, shipment: Shipment, transfer: Callable[[], str]) -> None:
        with self.callbacks.around(TrainContextCallback.on_checkpoint_transfer):
            name = transfer()
        self._proceed(self.lines.ask(Line.UPLOADS, Uploaded(name)))
        shipment.finish(self.storage)

    def _proceed(self, reply: Reply) -> None:
        assert isinstance(reply, Proceed)
        with self._noting_commit:  # The two lines' replies may cross.
            if reply.latest is not None and reply.commits > self._commits:
                self._commits, self.checkpoint = reply

    def _fail_from_background(self, error: Exception) -> None:
        stamp(error)
        add_note(error, "Raised while a checkpoint was uploaded in the background.")
        self.lines.fail(Line.UPLOADS, error)

    @contextlib.contextmanager
    def _call(self, caller: str) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"{caller} must be called by the worker, not by a process it forked."
            )
        if not self._is_training:
            raise RuntimeError(f"{caller} cannot be called before the training loop has begun.")
        with self._calling:
            if self._interruption is not None:
                raise self._out_of_step()
            if self._unfinished is not None:
                raise RuntimeError(
                    f"{caller} was called from within {self._unfinished}, by a signal handler, a "
                    "callback or an upload function. Set a flag there, and call it from the loop."
                )
            self._unfinished = caller
            try:
                yield
            except BaseException as error:
                self._interruption = error
                raise
            self._unfinished = None

    def _out_of_step(self) -> RuntimeError:
        error = RuntimeError(
            f"An earlier {self._unfinished} failed midway, with {self._interruption!r}, so this "
            "rank is out of step with the others. Let that error end the training loop."
        )
        error.__cause__ = self._interruption
        return error
