"""Feeds the history writer and the metrics endpoint, without ever waiting for either."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from msgspec import msgpack

from sunglint.engines.embedded.node.poller import Poller
from sunglint.engines.embedded.scheduler import nodes
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history import events
from sunglint.history.feed import Feed

_PATIENCE_S = 2.0


class Recorder:
    def __init__(
        self,
        state: State,
        poller: Poller,
        writer: tuple[socket.socket, int],
        session_name: str,
        metrics_port: int | None,
    ) -> None:
        self._state = state
        self._poller = poller
        self._writer_pid = writer[1]
        self.history = self._watch(Feed(writer[0]))
        self._waiting: dict[int, Callable[[], None]] = {}
        self._last_token = 0
        self._decode: Callable[[bytes], list[events.Event]] | None = None
        self._metrics: Feed | None = None
        self.metrics_url: str | None = None
        if metrics_port is not None:
            from sunglint.metrics.launch import start_endpoint

            self._endpoint = start_endpoint(metrics_port, session_name)
            self._metrics = self._watch(Feed(self._endpoint.channel, reader="metrics endpoint"))
            self.metrics_url = self._endpoint.url

    def add(self, encoded: bytes) -> None:
        if self._decode is None:
            self._decode = msgpack.Decoder(list[events.Event]).decode
        self._state.history += self._decode(encoded)

    def write(self) -> None:
        state = self._state
        batch, state.history = state.history, []
        self.history.send(batch)
        self._pump(self.history)
        if self._metrics is not None:
            self._metrics.send([*batch, *nodes.usage(state), self.history.counters])
            self._pump(self._metrics)

    def sync(self, then: Callable[[], None]) -> None:
        """Write, and call `then` once all of it is stored."""
        self.write()
        self._last_token += 1
        self._waiting[self._last_token] = then
        self.history.sync(self._last_token)
        self._pump(self.history)
        self._receive(self.history)

    def close(self) -> list[str]:
        """Return the writer's last warnings."""
        self.write()
        if self.history.close(_PATIENCE_S):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._writer_pid, 0)
        if self._metrics is not None:
            if not self._metrics.close(_PATIENCE_S):
                self._endpoint.process.kill()
            self._endpoint.process.wait()
        return self.history.receive().warnings

    def warn(self, text: str) -> None:
        for job in self._state.jobs.values():
            if not job.ended:
                self._state.warn(job, text)

    def _watch(self, feed: Feed) -> Feed:
        self._poller.add(feed.fileno(), lambda: self._receive(feed))
        return feed

    def _pump(self, feed: Feed) -> None:
        backlog = feed.pump()
        self._poller.when_writable(feed.fileno(), (lambda: self._pump(feed)) if backlog else None)
        if backlog:
            self._receive(feed)

    def _receive(self, feed: Feed) -> None:
        received = feed.receive()
        if received.gone:
            self._poller.remove(feed.fileno())
        for token in received.synced:
            self._waiting.pop(token)()
        if feed is self.history and self._metrics is not None:
            self._metrics.send([feed.counters])
            self._pump(self._metrics)
        for text in received.warnings:
            self.warn(text)
