"""Everything that the scheduler knows, and the outputs that it has not yet handed over."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import signals
from sunglint.engines.embedded.scheduler.capacity import Pool
from sunglint.engines.embedded.scheduler.model import (
    Actor,
    Client,
    Entry,
    Group,
    Job,
    Launch,
    Node,
    Queue,
    Shape,
    Task,
    Worker,
)
from sunglint.engines.embedded.scheduler.segments import Segments
from sunglint.history.events import Event

Timer = Callable[..., None]
"""Called with the state, and then the arguments that it was set with."""


class State:
    def __init__(
        self, hostname: str, memory_dir: str, disk_dir: str, budget: int, can_grow: bool
    ) -> None:
        self.hostname = hostname
        self.can_grow = can_grow
        self.now = 0.0
        """Monotonic, for timers."""
        self.wall = 0.0
        """Unix time, for the history."""

        self.nodes: dict[int, Node] = {}
        self.layout = 0
        """Goes up whenever nodes or bundles come or go."""
        self.pools_by_shape: dict[Shape, list[Pool]] = {}
        self.node_waiters: list[tuple[Client, int]] = []
        self.spread_turn = 0
        self.groups: dict[int, Group] = {}
        self.pending_groups: dict[int, Group] = {}
        self.too_little_for_groups: list[int] | None = None
        """The nodes' free amounts when the pending groups last failed to fit."""
        self.removed_groups: deque[int] = deque()

        self.jobs: dict[int, Job] = {}
        self.clients: dict[int, Client] = {}
        self.workers: dict[int, Worker] = {}
        self.idle: dict[Launch, list[Worker]] = {}
        self.starting: dict[Launch, int] = {}
        self.leased: dict[int, Worker] = {}
        """The workers that are running tasks, as opposed to actors."""

        self.entries: dict[int, Entry] = {}
        self.unseen_errors: dict[int, Job] = {}
        self.reported_errors: set[tuple[int, str]] = set()
        self.segments = Segments(
            memory_dir, disk_dir, budget, lambda p: self.commands.append(signals.DeleteFile(p))
        )
        self.tasks: dict[int, Task] = {}
        self.queues: dict[Shape, Queue] = {}
        self.actors: dict[int, Actor] = {}
        self.actor_names: dict[tuple[str, str], Actor] = {}
        self.obituaries: dict[int, wire.Failure] = {}

        # Consequences wait here rather than recurse: a chain of tasks may be any length.
        self.unblocked: deque[Task] = deque()
        self.unguarded: deque[Any] = deque()
        self.failed_constructors: deque[tuple[Actor, wire.Error]] = deque()
        self.ended_scopes: deque[Actor] = deque()
        self.should_dispatch = False
        self.stopping = False

        self.outbox: defaultdict[int, list[wire.FromNode]] = defaultdict(list)
        self.tickets: defaultdict[int, list[int]] = defaultdict(list)
        self.commands: list[signals.Command] = []
        self.history: list[Event] = []
        self.succeeded: list[Task] = []
        """Tasks that are not yet in `history`. Making events in batches is much cheaper."""
        self.unrecorded: dict[int, Task] = {}
        """Open tasks that have changed since the history last heard of them."""

        self._last_number = 0
        self._timers: list[tuple[float, int, Timer, tuple[Any, ...]]] = []
        self._timers_set = 0
        self.next_timer = math.inf
        self.recurring: set[Timer] = set()

    def new_number(self) -> int:
        """An id for a client or a node."""
        self._last_number += 1
        return self._last_number

    def layout_changed(self) -> None:
        self.layout += 1
        self.pools_by_shape.clear()
        self.too_little_for_groups = None

    def warn(self, job: Job, text: str) -> None:
        self.outbox[job.id].append(wire.Notice(text))

    def refuse(self, client: Client, request: wire.Request, kind: str, text: str) -> None:
        self.outbox[client.id].append(wire.Reply(request.number, failure=wire.Failure(kind, text)))

    def reply(self, client: Client, request: wire.Request, answer: Any = None) -> None:
        self.outbox[client.id].append(wire.Reply(request.number, answer))

    def after(self, seconds: float, timer: Timer, *args: Any) -> None:
        self._timers_set += 1
        heapq.heappush(self._timers, (self.now + seconds, self._timers_set, timer, args))
        self.next_timer = self._timers[0][0]

    def ensure(self, seconds: float, timer: Timer) -> None:
        """Set a timer unless it is set already."""
        if timer not in self.recurring:
            self.recurring.add(timer)
            self.after(seconds, timer)

    def run_due_timers(self) -> None:
        while self._timers and self._timers[0][0] <= self.now:
            _, _, timer, args = heapq.heappop(self._timers)
            self.recurring.discard(timer)
            timer(self, *args)
        self.next_timer = self._timers[0][0] if self._timers else math.inf
