"""The driver's thread that takes every process's reports, and feeds the history and the metrics."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import ray
from msgspec.structs import replace

from sunglint.engines.ray import reporter, reports
from sunglint.engines.ray.ledger import GRACE_S, Ledger
from sunglint.engines.ray.output import warn
from sunglint.engines.ray.reports import Batch, Job
from sunglint.engines.ray.survey import Survey
from sunglint.history.events import Event, JobState, LogChunk
from sunglint.history.feed import Feed

if TYPE_CHECKING:
    from sunglint.metrics.launch import Endpoint

_TICK_S = 0.1
_SURVEY_S = 1.0
_BUSY_SHARE = 0.05
_IN_FLIGHT_S = 2 * reporter.INTERVAL_S
"""How long a worker's report usually takes to arrive."""
_LOGS_IN_FLIGHT_S = 0.6
_CLOSE_TIMEOUT_S = 2


class _Sync(NamedTuple):
    asked_at: float
    answer: Callable[[], object]


class Collector:
    """Its public methods are thread-safe. All else belongs to its own thread."""

    def __init__(self, job: Job, relay: Any, endpoint: Endpoint | None) -> None:
        self._relay = relay
        self._mail: Any = None
        self._endpoint = endpoint
        self._metrics = Feed(endpoint.channel, reader="metrics endpoint") if endpoint else None
        self._writer, self._feed = _start_writer(job.session_name)
        self._ledger = Ledger()
        self._survey = Survey(job, self._ledger, warn)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._syncs: deque[_Sync] = deque()
        self._answers: dict[int, Callable[[], object]] = {}
        self._tokens = itertools.count()
        self._workers_by_process: dict[tuple[str, str], str] = {}
        self._unclaimed_logs: list[tuple[float, dict[str, Any]]] = []
        self._log_offsets: Counter[tuple[str, str]] = Counter()
        self._next_survey = self._last_activity = 0.0
        self._is_running = True

        now, namespace = time.time(), ray.get_runtime_context().namespace
        entrypoint = shlex.join(sys.orig_argv).encode(errors="backslashreplace").decode()
        self._job = JobState(job.job_id, now, "RUNNING", now, entrypoint, os.getpid(), namespace)
        self._events: list[Event] = [self._job]
        self._thread = threading.Thread(target=self._run, name="sunglint-collector", daemon=True)
        self._thread.start()

    def deliver(self, batch: Batch) -> None:
        self._inbox.put(functools.partial(self._add, batch))

    def deliver_logs(self, lines: dict[str, Any]) -> None:
        self._inbox.put(lambda: self._unclaimed_logs.append((time.monotonic(), lines)))

    def sync(self, timeout: float) -> bool:
        done = threading.Event()
        self._inbox.put(lambda: self._syncs.append(_Sync(time.monotonic(), done.set)))
        return done.wait(timeout)

    def close(self) -> None:
        """Store all that is known, and end the job's record."""
        self.sync(GRACE_S + _CLOSE_TIMEOUT_S)
        # Ray forwards output some time after it was written, and does not say when it has done so.
        time.sleep(max(0, self._last_activity + _LOGS_IN_FLIGHT_S - time.monotonic()))
        self._inbox.put(self._finish)
        self._thread.join(4 * _CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        self._ask_relay()
        is_busy = True
        while self._is_running:
            with contextlib.suppress(queue.Empty):
                pause = _TICK_S if is_busy else max(0, self._next_survey - time.monotonic())
                self._inbox.get(timeout=pause)()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get_nowait()()
            if self._is_running:
                is_busy = self._step(time.monotonic())

    def _step(self, now: float) -> bool:
        """Pass on what is due. Return whether more will be due soon."""
        self._events += self._ledger.events(time.time())
        ripe = []
        while self._syncs and self._is_ripe(self._syncs[0], now):
            ripe.append(self._syncs.popleft())
        if ripe or now >= self._next_survey:
            self._take_survey()
        if ripe:
            self._events += self._ledger.events(time.time(), everything=True)
        self._claim_logs(now)
        self._send()
        for sync in ripe:
            token = next(self._tokens)
            self._answers[token] = sync.answer
            self._feed.sync(token)
        is_blocked = False
        for feed in filter(None, (self._feed, self._metrics)):
            is_blocked |= feed.pump()
            received = feed.receive()
            for text in received.warnings:
                warn(text)
            for token in received.synced:
                self._answers.pop(token)()
        return is_blocked or bool(self._syncs or self._answers) or not self._ledger.is_quiet

    def _is_ripe(self, sync: _Sync, now: float) -> bool:
        # Nothing can ask a worker to report, so this waits for what is known to be on its way.
        return now - sync.asked_at >= (GRACE_S if self._ledger.awaits_reports else _IN_FLIGHT_S)

    def _take_survey(self) -> None:
        began = time.thread_time()
        # While Ray's head is unreachable, its own calls tell the program.
        with contextlib.suppress(ray.exceptions.RayError, OSError):
            self._events += self._survey.take()
        cost = time.thread_time() - began
        self._next_survey = time.monotonic() + max(_SURVEY_S, cost / _BUSY_SHARE)

    def _send(self) -> None:
        events, self._events = self._events, []
        self._feed.send(events)
        usage, self._survey.usage = self._survey.usage, []
        if self._metrics is not None and (events or usage):
            self._metrics.send([*events, *usage, self._feed.counters])

    def _ask_relay(self) -> None:
        def arrived(mail: Future[Any]) -> None:
            self._inbox.put(functools.partial(self._open_mail, mail))

        self._mail = self._relay.take.remote()
        self._mail.future().add_done_callback(arrived)

    def _open_mail(self, mail: Future[Any]) -> None:
        if not self._is_running:
            return
        if (error := mail.exception()) is not None:
            warn(f"Workers can no longer report to the history: {error}")
            return
        self._ask_relay()
        batches, tokens = mail.result()
        for batch in batches:
            self._add(reports.decode_batch(batch))
        for token in tokens:
            answer = functools.partial(self._relay.synced.remote, token)
            self._syncs.append(_Sync(time.monotonic(), answer))

    def _add(self, batch: Batch) -> None:
        sender, ledger = str(batch.sender.worker_id), self._ledger
        self._workers_by_process[batch.ip, str(batch.sender.pid)] = sender
        self._events += self._survey.note(batch)
        self._events += batch.events
        for submitted in batch.submitted:
            ledger.submitted(submitted, sender)
        for ran in batch.ran:
            ledger.ran(ran)
        for settled in batch.settled:
            ledger.settled(settled)
        if batch.ran or batch.settled:
            self._last_activity = time.monotonic()

    def _claim_logs(self, now: float) -> None:
        """Ray names the process that wrote some lines. Its first report says which worker it is."""
        unclaimed, self._unclaimed_logs = self._unclaimed_logs, []
        for arrived_at, lines in unclaimed:
            worker_id = self._workers_by_process.get((lines.get("ip", ""), str(lines["pid"])))
            if worker_id is not None:
                stream: Literal["out", "err"] = "err" if lines["is_err"] else "out"
                data = "".join(f"{line}\n" for line in lines["lines"]).encode(errors="replace")
                offset = self._log_offsets[worker_id, stream]
                self._log_offsets[worker_id, stream] += len(data)
                self._events.append(LogChunk(worker_id, stream, offset, time.time(), data, None, 0))
            elif now - arrived_at < GRACE_S:
                self._unclaimed_logs.append((arrived_at, lines))

    def _finish(self) -> None:
        self._is_running = False
        # The relay ends with its last handle and call, even where Ray stays connected.
        ray.cancel(self._mail)
        self._relay = None
        self._events += self._ledger.events(time.time(), everything=True)
        self._claim_logs(time.monotonic())
        ended = replace(self._job, at=time.time(), status="SUCCEEDED")
        # Python keeps the error that is ending the program. At a prompt, it ends nothing.
        is_exiting = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
        if is_exiting and (error := getattr(sys, "last_value", None)) is not None:
            message = f"Its driver raised {type(error).__name__}."
            ended = replace(ended, status="FAILED", message=message)
        self._events.append(ended)
        self._send()
        if self._feed.close(_CLOSE_TIMEOUT_S):
            self._writer.wait()
        if self._metrics and self._endpoint and self._metrics.close(_CLOSE_TIMEOUT_S):
            self._endpoint.process.wait()


def _start_writer(session_name: str) -> tuple[subprocess.Popen[bytes], Feed]:
    ours, theirs = socket.socketpair()
    with theirs:
        module = "sunglint.history.writer"
        writer = subprocess.Popen(
            [sys.executable, "-m", module, str(theirs.fileno()), session_name, "ray"],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    # A forked child that kept this end open would hide the driver's death from the writer.
    os.register_at_fork(after_in_child=ours.close)
    return writer, Feed(ours)
