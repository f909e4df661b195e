"""The actor that runs one rank. The controller talks to it beside the training loop."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from sunglint.core import device, pickling, session
from sunglint.core.actor_class import method
from sunglint.train._barrier import Message, Reply
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._context import TrainContext, WorkerRun, begin_run
from sunglint.train._errors import describe

CONTROL = "control"
"""The concurrency group of the methods that run beside the training loop."""


class Location(NamedTuple):
    node_id: str
    pid: int
    gpu_ids: tuple[str, ...]


class TrainingLoop(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    context: Callable[[], contextlib.AbstractContextManager[Any]]


class Activity(NamedTuple):
    stack: str
    collectives: int | None
    """How many collective operations the rank has begun, if its backend can tell."""
    in_collective: bool = False


class CollectiveProbe(NamedTuple):
    """Lets a backend reveal that one rank waits in a collective while another waits in report."""

    begun: Callable[[], int | None]
    files: tuple[str, ...]
    """How the paths begin of the code in which a rank waits for a collective."""


_probe = CollectiveProbe(lambda: None, ())


def watch_collectives(probe: CollectiveProbe) -> None:
    global _probe
    _probe = probe


class TrainWorker:
    _run: WorkerRun
    _loop_thread = 0

    def locate(self) -> Location:
        identity = session.engine().identity()
        return Location(identity.node_id, os.getpid(), identity.gpu_ids)

    def join(
        self,
        context: TrainContext,
        folder: str,
        checkpoint: Checkpoint | None,
        node_gpus: list[str],
    ) -> None:
        self._run = WorkerRun(context, folder, checkpoint)
        begin_run(self._run)
        if own := self.locate().gpu_ids:
            # Collectives between a node's GPUs need each process to see all of them.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)
            device.assign(f"cuda:{node_gpus.index(own[0])}")
        else:
            device.assign("cpu")

    def execute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def train(self, loop: TrainingLoop) -> bytes | str:
        """Return the loop's value pickled, or why it cannot be, which must not fail the run."""
        self._loop_thread = threading.get_ident()
        try:
            with loop.context():
                value = loop.function(*loop.arguments)
        except SystemExit as exit:
            raise RuntimeError(
                f"The training loop called sys.exit({exit.code!r}). Return from it instead."
            ) from exit
        finally:
            self._run.outbox.put(None)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
        try:
            return pickling.dumps(value if self._run.context.get_world_rank() == 0 else None)
        except Exception as error:
            return describe(error)

    @method(concurrency_group=CONTROL, enable_task_events=False)
    def exchange(self, reply: Reply | None) -> Message | None:
        """Answer the loop's last message, and wait for its next."""
        if reply is not None:
            self._run.inbox.put(reply)
        return self._run.outbox.get()

    @method(concurrency_group=CONTROL, enable_task_events=False)
    def ping(self) -> None:
        pass

    @method(concurrency_group=CONTROL, enable_task_events=False)
    def activity(self) -> Activity:
        frame = sys._current_frames().get(self._loop_thread)
        frames = [] if frame is None else list(traceback.extract_stack(frame))
        start = max((i + 1 for i, f in enumerate(frames) if f.filename == __file__), default=0)
        stack = "".join(traceback.format_list(frames[start:]))
        in_collective = bool(frames) and frames[-1].filename.startswith(_probe.files)
        return Activity(stack, _probe.begun(), in_collective)
