"""A worker's main thread, and what it does with each message from the node."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING

from sunglint.core import session
from sunglint.core.environment import unmet_requirements
from sunglint.engines.embedded import startup, wire
from sunglint.engines.embedded.worker import streams
from sunglint.engines.embedded.worker.engine import Call, WorkerEngine
from sunglint.engines.embedded.worker.execution import Executor
from sunglint.engines.embedded.worker.lanes import Lane, ThreadLane, Unstarted

if TYPE_CHECKING:
    from sunglint.engines.embedded.worker.loop_lane import LoopLane

_EXIT_HANDLERS_S = 5


def run(start: startup.WorkerStart, channel: socket.socket, descriptors: list[int]) -> None:
    out, err, *tickets = descriptors
    engine = WorkerEngine(channel, start)
    streams.redirect(out, err, engine.current_task_id)
    faulthandler.enable(2)
    # When memory runs out, the kernel should take a worker, which can be retried.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")
    _reseed()
    worker = Worker(engine)
    worker.executor.broken = _enter_environment(start)
    session.bind_worker(engine)
    engine.send(wire.Started())
    engine.connection.start()
    try:
        if tickets:
            worker.serve_tasks(tickets[0])
        else:
            worker.serve_actor()
    finally:
        # A thread that the user's code left running would otherwise keep the process for ever.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_HANDLERS_S)


def _reseed() -> None:
    """Forks of one template would otherwise all draw the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _enter_environment(start: startup.WorkerStart) -> wire.Failure | None:
    try:
        startup.apply(start.setting)
    except OSError as error:
        if start.environment.working_dir is not None:
            return wire.Failure("RuntimeEnvSetupError", f"The working_dir is unusable: {error}")
    if start.environment.pip and (unmet := unmet_requirements(start.environment.pip)):
        return wire.Failure(
            "RuntimeEnvSetupError",
            f"The runtime_env needs {', '.join(unmet)}. The embedded engine installs nothing: "
            f"install that for {sys.executable}.",
        )
    return None


class Worker:
    """Its `_on_*` methods run on whichever thread is reading the connection."""

    def __init__(self, engine: WorkerEngine) -> None:
        self.engine = engine
        self.executor = Executor(engine)
        self._definitions: dict[int, wire.Define] = {}
        self._inbox: deque[Call] = deque()
        """Calls for the main thread."""
        self._lanes: dict[str | None, Lane] = {}
        self._main_loop: LoopLane | None = None
        self._unstarted = Unstarted()
        self._last_run: wire.Run | None = None
        self._dismissed = False
        engine.on(wire.Define, lambda define: self._definitions.__setitem__(define.id, define))
        engine.on(wire.Run, self._on_run)
        engine.on(wire.Become, self._on_become)
        engine.on(wire.Cancel, self._on_cancel)
        engine.on(wire.Consumed, self._on_consumed)
        engine.on(wire.Forget, self._on_forget)
        engine.on(wire.Exit, self._on_exit)

    def serve_tasks(self, tickets: int) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        inbox, engine, execute = self._inbox, self.engine, self.executor.run
        while self._await_call():
            arrived = len(inbox)
            try:
                (ticket,) = wire.TICKET.unpack(os.read(tickets, wire.TICKET.size))
            except BlockingIOError:
                # A ticket is issued before its task is sent, so all of these were recalled.
                for _ in range(arrived):
                    self._drop(inbox.popleft())
                continue
            while (inbox or self._await_call()) and inbox[0].run.ticket != ticket:
                self._drop(inbox.popleft())
            if inbox:
                engine.main_call = inbox.popleft()
                execute(engine.main_call)
                engine.main_call = None

    def serve_actor(self) -> None:
        engine = self.engine
        engine.connection.wait(lambda: engine.actor or self._dismissed)
        if self._main_loop is not None:
            self._main_loop.serve()
        while self._await_call():
            call = self._inbox.popleft()
            if self._unstarted.claim(call) and not engine.exiting:
                engine.main_call = call
                self.executor.run(call)
                engine.main_call = None
        hook = getattr(self.executor.instance, "__ray_shutdown__", None)
        try:
            if hook is not None and self._main_loop is not None:
                self._main_loop.finish(hook)
            elif hook is not None:
                hook()
        except Exception:
            traceback.print_exc()
        del hook
        self.executor.instance = None

    def _await_call(self) -> bool:
        if not (self._inbox or self._dismissed):
            self.engine.connection.wait(self._has_news)
        return not self._dismissed and len(self._inbox) > 0

    def _has_news(self) -> object:
        return self._inbox or self._dismissed

    def _drop(self, call: Call) -> None:
        if self.executor.calls.get(call.run.task) is call:
            del self.executor.calls[call.run.task]

    def _on_run(self, run: wire.Run) -> None:
        if run is self._last_run:
            return
        call = self.executor.calls[run.task] = Call(run, self._definitions[run.definition])
        self._last_run = run
        if run.ticket:
            self._inbox.append(call)
            return
        self._unstarted[run.task] = call
        spec = call.definition.spec
        lane = self._lanes.get(spec.concurrency_group)
        if spec.method is None:
            self.engine.constructor = call
            lane = self._main_loop
        if lane is None:
            self._inbox.append(call)
        else:
            lane.submit(call)

    def _on_become(self, become: wire.Become) -> None:
        spec, executor, unstarted = become.spec, self.executor, self._unstarted
        if spec.is_async:
            from sunglint.engines.embedded.worker.loop_lane import LoopLane

            self._lanes[None] = self._main_loop = LoopLane(
                executor, unstarted, spec.max_concurrency
            )
            for group, size in spec.concurrency_groups:
                loop = self._lanes[group] = LoopLane(executor, unstarted, size)
                threading.Thread(target=loop.serve, name=f"sunglint-{group}", daemon=True).start()
        else:
            if spec.max_concurrency > 1:
                self._lanes[None] = ThreadLane(executor, unstarted, spec.max_concurrency)
            for group, size in spec.concurrency_groups:
                self._lanes[group] = ThreadLane(executor, unstarted, size)
        if spec.is_async or spec.concurrency_groups:
            # Calls arrive while the main thread is busy, and so is not reading.
            self.engine.connection.has_listeners = lambda: True
        self.engine.actor = become

    def _on_cancel(self, cancel: wire.Cancel) -> None:
        call = self.executor.calls.get(cancel.task)
        if call is None or call.cancelled:
            return
        call.cancelled = True
        if call.run.ticket:
            if self.executor.interruptible is call:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif self._unstarted.claim(call):
            self.executor.report(self.executor.failed(call, KeyboardInterrupt(), time.time(), []))
        elif interrupt := call.interrupt:
            interrupt()

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        """Only the cancelled task's own code is interrupted, never the next task or a report."""
        call = self.executor.interruptible
        if call is not None and call.cancelled:
            self.executor.interruptible = None
            raise KeyboardInterrupt

    def _on_consumed(self, consumed: wire.Consumed) -> None:
        if call := self.executor.calls.get(consumed.task):
            call.consumed = consumed.count
            if wake := call.on_consumed:
                wake()

    def _on_forget(self, forget: wire.Forget) -> None:
        if self._definitions.pop(forget.id, None) is None:
            self.executor.forget_code(forget.id)

    def _on_exit(self, message: wire.Exit) -> None:
        self._dismissed = self.engine.exiting = True
        if self._main_loop is not None:
            self._main_loop.stop()
