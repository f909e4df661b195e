"""The node's end of one worker's socket and pipes."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Callable

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.node.output import OutputPipe
from sunglint.engines.embedded.node.poller import Peer, Poller
from sunglint.engines.embedded.scheduler.model import Worker
from sunglint.engines.embedded.scheduler.state import State

FRAMING: wire.Framing[wire.ToNode] = wire.Framing(wire.ToNode)


class WorkerLink:
    def __init__(
        self,
        state: State,
        poller: Poller,
        worker: Worker,
        show: Callable[[int, wire.Output], None],
    ) -> None:
        with contextlib.ExitStack() as undo:

            def pipe() -> tuple[int, int]:
                ends = os.pipe()
                for end in ends:
                    undo.callback(os.close, end)
                return ends

            out, err = pipe(), pipe()
            self._tickets = pipe() if worker.actor is None else None
            ours, theirs = map(undo.enter_context, socket.socketpair())
            their_tickets = [os.dup(self._tickets[0])] if self._tickets else []
            undo.pop_all()

        self.their_descriptors = [theirs.detach(), out[1], err[1], *their_tickets]
        if self._tickets:
            os.set_blocking(self._tickets[0], False)
        ours.setblocking(False)
        self.peer = Peer(ours, FRAMING, poller)
        self.outputs = (
            OutputPipe(state, poller, worker, "out", out[0], show),
            OutputPipe(state, poller, worker, "err", err[0], show),
        )

    def issue(self, tickets: list[int]) -> None:
        assert self._tickets is not None
        os.write(self._tickets[1], struct.pack(f"<{len(tickets)}Q", *tickets))

    def recall(self) -> int:
        """Take back the tickets that the worker has not taken, and return how many."""
        try:
            return len(os.read(self._tickets[0], 65536)) // wire.TICKET.size if self._tickets else 0
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.peer.close()
        for output in self.outputs:
            output.close()
        for end in self._tickets or ():
            os.close(end)
