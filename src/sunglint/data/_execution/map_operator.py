"""The operator that runs tasks: it starts them, holds them back, retries them and orders them.

A task streams its blocks. While too many wait for the reader, the operator takes no more, and the
engine pauses the task. So the budget holds whatever one task produces.

Retries are made here and not by the engine, which would pair a block of one attempt with the
description of another, and could not say which input it was that kept killing its worker.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sunglint.core.preloading import slow_modules
from sunglint.core.refs import Waitable
from sunglint.data._blocks.block import Piece
from sunglint.data._execution import budget
from sunglint.data._execution.allocation import Allowance, Demand
from sunglint.data._execution.budget import Room
from sunglint.data._execution.feeds import Bundles, Feed
from sunglint.data._execution.flight import Flight
from sunglint.data._execution.mishaps import Mishaps
from sunglint.data._execution.operators import Handlers, Operator
from sunglint.data._execution.pool import ActorPool, calls_per_actor
from sunglint.data._execution.runners import LOST_WORKER, Assignment, Runner, Tasks
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.task import Program, TaskInfo
from sunglint.data._execution.tolerance import Pardons
from sunglint.data._plan.compute import ActorPoolStrategy
from sunglint.data._plan.step import Step
from sunglint.data._sharing.membership import AWAY_S, GONE_S
from sunglint.data._transforms.attended import AttendedStep, Listener
from sunglint.exceptions import RayTaskError

_LOOKAHEAD = 4
"""How many rounds of tasks an operator may be ahead of its reader, however small their output."""
_LARGEST_GUESS = 128 * 2**20


class Load(NamedTuple):
    """An operator's tasks in flight, in CPUs."""

    working: float = 0
    kept: float = 0
    """By those that are held back."""
    borrowed: float = 0


class MapOperator(Operator):
    """Runs steps on each job of its feed. Nothing is started before `allot`."""

    def __init__(
        self,
        demand: Demand,
        steps: tuple[Step, ...],
        feed: Feed,
        inputs: Sequence[Operator],
        submitter: Submitter,
        pardons: Pardons,
    ) -> None:
        super().__init__(demand.name, inputs)
        self.demand = demand
        self.submitter = submitter
        self.subcluster = submitter.subcluster_of(demand.name, demand.request)
        self._steps = steps
        self._listeners: list[Listener] = []
        self._feed = feed
        self._mishaps = Mishaps(demand, submitter.context, pardons)
        self._strategy = demand.compute if isinstance(demand.compute, ActorPoolStrategy) else None
        self._runner: Runner | None = None
        self._tasks: deque[Flight] = deque()
        self._unstarted: list[Flight] = []
        self._started = 0
        self._next_row: int | None = 0
        self._unordered_bytes = 0
        self._unordered_pieces = 0
        self._largest_output: int | None = None
        self._queue_bytes = 0
        self._window = self._window_bytes = 0
        self._tasks_may_pause = False
        self._began_at = 0.0
        self._held_since: float | None = None
        if self._strategy and isinstance(feed, Bundles):
            feed.is_for_several_actors = (
                min(self._strategy.max_size, submitter.grain.parallelism) > 1
            )

    def allot(self, allowance: Allowance, beside_pool: bool) -> None:
        """May be called again as it runs."""
        if self._runner and not self.finished:
            self._runner.allot(allowance)
        self.allowance, self._beside_pool = allowance, beside_pool
        self._width = allowance.size
        capacity, cpus = self.subcluster.capacity, self.demand.request.cpus
        running = int(max(capacity.cpus, capacity.idle_cpus) / cpus) if cpus else self._width
        self._at_once = max(1, min(self._width, running))
        if strategy := self._strategy:
            self._width *= calls_per_actor(strategy, self.demand.request)
            self._at_once = self._width
        self._most_ahead = _LOOKAHEAD * self._width
        if strategy and strategy.max_num_outputs_per_actor:
            self._most_ahead = allowance.size * strategy.max_num_outputs_per_actor

    def appetite(self, away_s: float) -> int:
        """How many tasks or actors it could keep busy. Its reader has been away for `away_s`."""
        if self._runner is None:
            return 0
        work = 0
        if away_s < AWAY_S:
            work = sum(not (task.done or self._is_held(task)) for task in self._tasks)
            if not self._is_full():
                ahead = len(self._tasks) + len(self.output)
                work += max(0, min(self._feed.backlog, self._most_ahead - ahead))
        compute = self.demand.compute
        if not isinstance(compute, ActorPoolStrategy):
            return min(work, compute.size or work)
        if away_s >= GONE_S:
            return 1
        least = compute.min_size if work else 0
        return int(min(max(work, self._runner.actors, least), compute.max_size))

    def shed(self) -> None:
        if self._runner:
            self._runner.shed()

    def _open(self) -> Runner:
        submitter, context = self.submitter, self.submitter.context
        if context.target_max_block_size is not None:
            context = replace(context, target_max_block_size=submitter.block_bytes)
        try:
            program = submitter.put(Program(tuple(map(self._attended, self._steps)), context))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"{self.name} cannot be sent to a worker: {error}. Create such objects inside the "
                "function, or in a class's constructor."
            ) from None
        block_bytes = min(submitter.block_bytes, _LARGEST_GUESS)
        window = self._window = budget.window(self._queue_bytes, self._at_once, block_bytes)
        self._window_bytes = window * block_bytes
        request = self.demand.request
        assignment = Assignment(
            self.name, submitter, request, self.subcluster, program, window, self._beside_pool
        )
        if self._strategy is None:
            return Tasks(assignment, self.allowance)
        return ActorPool(assignment, self.allowance, self._strategy, slow_modules(self._steps))

    def _attended(self, step: Step) -> Step:
        if isinstance(step, AttendedStep):
            step, listener = step.opened()
            self._listeners.append(listener)
        return step

    @property
    def held_bytes(self) -> int:
        in_flight = sum(task.input_bytes + self._yet_to_store(task) for task in self._tasks)
        return self._waiting_bytes + in_flight

    @property
    def _waiting_bytes(self) -> int:
        return self.output.nbytes + self._unordered_bytes

    @property
    def _expected_bytes(self) -> int:
        """What a task may store unasked. Before any has finished, that is all that it is let."""
        if self._largest_output is None:
            return self._window_bytes
        return min(self._largest_output, self._window_bytes)

    def _yet_to_store(self, task: Flight) -> int:
        return 0 if task.done else self._expected_bytes

    @property
    def load(self) -> Load:
        working = kept = borrowed = 0.0
        for task in self._tasks:
            if task.call is not None and self._is_held(task):
                kept += task.call.keeps
            elif task.call is not None:
                working += task.call.cpus
                borrowed += task.call.loan
        return Load(working, kept, borrowed)

    @property
    def kept_cpus(self) -> float:
        """What its tasks would keep if the reader never came back."""
        return sum(task.call.keeps for task in self._tasks if task.call)

    @property
    def is_running(self) -> bool:
        """Whether it has a task that is neither queued nor held back."""
        return any(task.call and task.began and not self._is_held(task) for task in self._tasks)

    def _is_full(self, task: Flight | None = None) -> bool:
        """Whether a task's next block, or with None a new task, must wait for the reader."""
        if not self._tasks or task is self._tasks[0]:
            # All else waits for this one, so the output of later tasks must not stop it.
            pieces, nbytes = len(self.output), self.output.nbytes
        else:
            pieces, nbytes = len(self.output) + self._unordered_pieces, self._waiting_bytes
        return pieces > 0 and (pieces >= self._most_ahead or nbytes >= self._queue_bytes)

    def _is_held(self, task: Flight) -> bool:
        return task.may_be_held and self._is_full(task)

    def _has_room(self, room: Room) -> bool:
        if not self._tasks and not self.output:
            return True
        if len(self._tasks) + len(self.output) >= self._most_ahead or self._is_full():
            return False
        # A queued task would start when another paused, in one more process with its own memory.
        cautious = self._largest_output is None or self._tasks_may_pause
        if cautious and sum(not task.done for task in self._tasks) >= self._at_once:
            return False
        most_input = self._strategy and self._strategy.max_input_bytes_per_actor
        if most_input and sum(t.input_bytes for t in self._tasks) >= most_input * self._most:
            return False
        return self._expected_bytes <= room.nbytes

    @property
    def _most(self) -> int:
        return self.allowance.size

    def advance(self, room: Room) -> bool:
        if self.finished:
            return False
        self._queue_bytes = room.queue_bytes
        if self._strategy and (most := self._strategy.max_num_output_bytes_per_actor):
            self._queue_bytes = min(self._queue_bytes, most * self._most)
        runner = self._runner = self._runner or self._open()
        moved = self._feed.gather()
        if self._feed.ended and not self._tasks:
            runner.stop()
            self._finish()
            return True
        has_room = self._feed.backlog > 0 and self._has_room(room)
        backlog = len(self._unstarted) + (self._feed.backlog if has_room else 0)
        if backlog and runner.can_start(room):
            self._start(self._unstarted.pop() if self._unstarted else self._new_task(), room)
            return True
        runner.scale(backlog, more_to_come=not self._feed.ended)
        self._update_figures()
        return moved

    def _new_task(self) -> Flight:
        job = self._feed.take()
        info = TaskInfo(self.name, self._started, 0, job.files, self._next_row)
        known = self._next_row is not None and job.rows is not None
        self._next_row = (self._next_row or 0) + (job.rows or 0) if known else None
        self._began_at = self._began_at or time.monotonic()
        self._started += 1
        self.figures.rows_in += sum(piece.rows for piece in job.inputs)
        # The inputs of an exchange's second half were stored before, and are not its to free.
        input_bytes = sum(piece.nbytes for piece in job.inputs) if self.inputs else 0
        self._tasks.append(Flight(job, info, input_bytes))
        return self._tasks[-1]

    def _start(self, task: Flight, room: Room) -> None:
        assert self._runner is not None
        task.start(self._runner, room)
        if self._strategy and task is not self._tasks[-1]:
            for other in self._tasks:
                other.unbound |= other.info.number > task.info.number

    def reclaim(self, room: Room) -> bool:
        """Start again, on borrowed CPUs, a task that waits for those that others keep.

        Should it have begun at this very moment, that is a retry like any other.
        """
        for task in self._tasks:
            if task.call and not task.began and not self._is_full(task):
                assert self._runner is not None
                self.submitter.cancel(task.call.stream)
                self._runner.ended(task.call, lost=False)
                self._start(task, room)
                return True
        return False

    def handlers(self) -> Handlers:
        handlers = self._runner.handlers() if self._runner else {}
        for task in self._tasks:
            if task.call is not None and self._is_held(task):
                handlers[task.call.stream.completed()] = functools.partial(self._drain, task)
            elif task.call is not None:
                handlers[task.call.stream] = functools.partial(self._receive, task)
        return handlers

    def _drain(self, task: Flight) -> None:
        """All of its output is stored, so holding it back would only hide that it has ended."""
        task.unbound = True

    def _receive(self, task: Flight) -> None:
        call, runner = task.call, self._runner
        assert call is not None
        assert runner is not None
        try:
            while (news := task.read()) is not None:
                self._accept(task, *news)
                self._release()
                if self._is_held(task) or not call.stream.next_ready():
                    return
            runner.ended(call, lost=False)
            self._complete(task)
        except RayTaskError as error:
            runner.ended(call, lost=False)
            self._raised(task, error)
        except LOST_WORKER as error:
            if runner.ended(call, lost=True):
                self._mishaps.killed_its_worker(task, error)
            self._retry(task)
        self._release()

    def _accept(self, task: Flight, pieces: Sequence[Piece], notes: Sequence[Any]) -> None:
        for note, listener in itertools.product(notes, self._listeners):
            listener.receive(note)
        task.pieces += pieces
        self._unordered_pieces += len(pieces)
        self._unordered_bytes += sum(piece.nbytes for piece in pieces)
        if self.submitter.context.enforce_schemas and pieces and pieces[0].rows:
            self._mishaps.check_schema(task, pieces[0].schema)

    def _complete(self, task: Flight) -> None:
        task.land()
        self._tasks_may_pause |= task.blocks >= self._window
        self._largest_output = max(self._largest_output or 0, task.nbytes)
        self.figures.tasks_done += 1
        self.figures.wall_s = time.monotonic() - self._began_at
        if task.usage:
            self.figures.add(*task.usage)

    def _raised(self, task: Flight, error: RayTaskError) -> None:
        writing_stage = len(self.figures.step_s) - 1 if self.figures.writes else None
        if self._mishaps.raised(task, error, writing_stage):
            self._retry(task)
        else:
            self.figures.errored_tasks += 1
            self._complete(task)

    def _retry(self, task: Flight) -> None:
        task.rewind()
        self.figures.retries += 1
        self._unstarted.append(task)
        self._unstarted.sort(key=lambda each: -each.info.number)

    def _release(self) -> None:
        while self._tasks:
            first = self._tasks[0]
            for piece in first.pieces:
                self._unordered_pieces -= 1
                self._unordered_bytes -= piece.nbytes
                self._emit(piece, first.job.late)
            first.pieces = []
            if not first.done:
                return
            self._tasks.popleft()

    def _update_figures(self) -> None:
        figures, now = self.figures, time.monotonic()
        figures.tasks_in_flight = sum(task.call is not None for task in self._tasks)
        figures.actors = self._runner.actors if self._runner else 0
        figures.peak_actors = max(figures.peak_actors, figures.actors)
        figures.held_bytes = self._waiting_bytes
        figures.peak_held_bytes = max(figures.peak_held_bytes, figures.held_bytes)
        if self._held_since is not None:
            figures.held_back_s += now - self._held_since
        has_work = self._feed.backlog or figures.tasks_in_flight
        self._held_since = now if has_work and self.output and self._is_full() else None

    def _finish(self) -> None:
        super()._finish()
        self._update_figures()
        self.figures.held_bytes = 0
        while self._listeners:
            self._listeners.pop().close()

    def stop(self) -> list[Waitable]:
        ending = self._runner.stop() if self._runner else []
        if self._tasks:
            self.figures.wall_s = time.monotonic() - self._began_at
        self._tasks.clear()
        self._unstarted.clear()
        self._feed.clear()
        self._unordered_bytes = self._unordered_pieces = 0
        super().stop()
        return ending
