"""The actor that runs one rank. The controller talks to it beside the training loop."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sunglint.core import device, pickling, session
from sunglint.core.actor_class import method
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import describe
from sunglint.train._faults import stamp
from sunglint.train._hooks.manager import CallbackManager
from sunglint.train._storage.layout import Storage
from sunglint.train._worker import stacks
from sunglint.train._worker.context import TrainContext, set_run
from sunglint.train._worker.messages import Line, Message, Reply
from sunglint.train._worker.rank import Rank
from sunglint.train._worker.rank_log import LogName, RankLog
from sunglint.train.callback import RayTrainCallback, WorkerCallback


class Location(NamedTuple):
    node_id: str
    pid: int
    gpu_ids: tuple[str, ...]


class WorkerSetup(NamedTuple):
    """What is the same for all ranks of an attempt."""

    storage: Storage
    checkpoint: Checkpoint | None
    run_id: str
    attempt: int
    callbacks: Sequence[RayTrainCallback] = ()
    log_level: str = "INFO"
    can_validate: bool = False

    def log_name(self, rank: int) -> LogName:
        return LogName(self.storage, self.run_id, self.attempt, rank)


class TrainingLoop(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    context: Callable[[], contextlib.AbstractContextManager[Any]]


class TrainWorker:
    """With `in_driver`, it is a plain object, and leaves its process's streams alone."""

    def __init__(
        self, in_driver: bool = False, listen: Callable[[object], None] | None = None
    ) -> None:
        self._in_driver = in_driver
        self._rank: Rank | None = None
        self._log: RankLog | None = None
        self._loop_thread: int | None = None
        if listen is not None:
            listen(self)

    def locate(self) -> Location:
        identity = session.engine().identity()
        return Location(identity.node_id, os.getpid(), identity.gpu_ids)

    def take_gpu(self, node_gpus: list[str]) -> None:
        """Apart from `join`, whose arguments may import a module that starts CUDA."""
        if device.cuda_has_started():  # Too late to see any but its own.
            device.assign("cuda:0")
            return
        # Collectives between a node's GPUs are fastest when each process sees all of them.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)
        device.assign(f"cuda:{node_gpus.index(self.locate().gpu_ids[0])}")

    def join(self, context: TrainContext, setup: WorkerSetup) -> None:
        if not self._in_driver:
            # An engine's own handler would make SIGTERM look like sys.exit() in the loop.
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _log_to_stderr(setup.log_level)
            self._log = RankLog(setup.log_name(context.get_world_rank()))
            stacks.answer_from_outside()
            device.assign(device.current() or "cpu")
        callbacks = CallbackManager(setup.callbacks)
        self._rank = Rank(context, setup.storage, setup.checkpoint, callbacks, setup.can_validate)
        set_run(self._rank)
        callbacks.call(WorkerCallback.after_init_train_context)

    def execute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def train(self, loop: TrainingLoop) -> bytes | str:
        """Return the loop's value pickled, or why it cannot be, which must not fail the run."""
        rank = self._rank
        assert rank is not None
        self._loop_thread, last_words = threading.get_ident(), ""
        try:
            with loop.context():
                value = _run_to_its_end(rank, loop)
        except Exception:
            last_words = traceback.format_exc()
            raise
        finally:
            rank.close()
            if self._log is not None:
                self._log.close(last_words)
        try:
            return pickling.dumps(value if rank.context.get_world_rank() == 0 else None)
        except Exception as error:
            return describe(error)

    @method(enable_task_events=False)
    def exchange(self, line: Line, reply: Reply | None) -> Message | None:
        assert self._rank is not None
        return self._rank.lines.exchange(line, reply)

    @method(enable_task_events=False)
    def ping(self) -> None:
        pass

    @method(enable_task_events=False)
    def activity(self) -> stacks.Activity:
        uploader = self._rank.uploads.thread if self._rank else None
        return stacks.activity(self._loop_thread, uploader.ident if uploader else None)

    def shutdown(self) -> None:
        if self._rank is not None:
            with contextlib.closing(self._rank.callbacks) as callbacks:
                callbacks.call(WorkerCallback.before_worker_shutdown)

    def leave(self) -> None:
        """In the driver, which goes on: end every call that waits, and forget the run."""
        if self._rank is not None:
            self._rank.close()
        set_run(None)


def _run_to_its_end(rank: Rank, loop: TrainingLoop) -> Any:
    rank.begin()
    try:
        try:
            value = loop.function(*loop.arguments)
        except SystemExit as exit:
            raise RuntimeError(
                f"The training loop called sys.exit({exit.code!r}). Return from it instead."
            ) from exit
        rank.finish()
    except Exception as error:
        stamp(error)  # Before the backend's context ends, and so makes the other ranks fail.
        raise
    return value


def _log_to_stderr(level: str) -> None:
    logger, handler = logging.getLogger("sunglint.train"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
