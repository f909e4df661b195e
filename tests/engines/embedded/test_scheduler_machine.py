"""Drives the pure scheduler at random, with simulated workers and a fake clock."""

import os
from collections import Counter, deque

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sunglint.core.labels import Selector
from sunglint.core.specs import STREAMING, ActorSpec, Environment, GroupSpec, Placement, TaskSpec
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import Scheduler, journal, objects, signals, tasks
from sunglint.engines.embedded.scheduler.model import FAILED, FINISHED, SENT
from sunglint.engines.embedded.scheduler.placement import acquire
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history.events import TaskAttempt

picks = st.integers(0, 1000)
selectors = st.sampled_from([None, None, "a", "b", "!a", "in(a, c)", "!in(a,b)"]).map(
    lambda text: Selector.parse(text and {"zone": text})
)
amounts = st.sampled_from(
    [(), *[(("CPU", 1.0),)] * 4, (("CPU", 0.5),), (("CPU", 2.0),), (("GPU", 0.5),), (("GPU", 1.0),)]
)
placements = st.builds(
    Placement,
    resources=amounts,
    selectors=st.lists(selectors, min_size=1, max_size=2).map(tuple),
    spread=st.sampled_from([False, False, False, True]),
)


def pick(items, number):
    items = list(items)
    return items[number % len(items)] if items else None


class Process:
    """What a real worker would have in its pipe, its inbox and its hands."""

    def __init__(self, for_actor):
        self.for_actor = for_actor
        self.started = self.doomed = False
        self.tickets = deque()
        self.inbox = deque()
        self.running = None
        self.yielded = 0

    def take_next(self):
        if self.running is None and self.for_actor and self.inbox:
            self.running = self.inbox.popleft()
        elif self.running is None and self.tickets:
            ticket = self.tickets.popleft()
            while (run := self.inbox.popleft()).ticket != ticket:
                pass
            self.running = run


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(can_grow=st.booleans())
    def begin(self, can_grow):
        self.state = State("host", "/memory", "/disk", 1000, can_grow)
        self.scheduler = Scheduler(self.state)
        self.now = 0.0
        self.last_id = 1 << wire.COUNTER_BITS
        self.processes = {}
        self.submitted = []
        self.results = Counter()
        self.attempts_ended = Counter()
        self.callers, self.specs, self.values, self.latest_call = {}, {}, {}, {}
        self.cancelled, self.grants = set(), set()
        self.actors, self.groups, self.files = [], [], set()
        self.add_node("a", 2, 1)
        self.add_node("b", 2, 0)
        self.drivers = [self.join(), self.join()]

    def join(self):
        context = wire.JobContext("test", b"/", (), "space", Environment(), True)
        return self.scheduler.join(signals.Joined(1, context))

    def new_id(self):
        self.last_id += 4
        return self.last_id

    def feed(self, sender, *events):
        """Do what the node's shell does."""
        state = self.state
        state.now = state.wall = self.now
        self.scheduler.feed(sender, events)
        while True:
            self.scheduler.decide()
            commands, state.commands = state.commands, []
            for command in commands:
                if isinstance(command, signals.Spawn):
                    self.processes[command.worker_id] = Process(command.for_actor)
            self.deliver()
            for command in commands:
                self.execute(command)
            if not commands:
                break
        journal.successes(state)
        for event in state.history:
            if isinstance(event, TaskAttempt) and event.state in (FINISHED, FAILED):
                self.attempts_ended[event.task_id, event.attempt_number] += 1
        state.history.clear()

    def deliver(self):
        for worker_id, tickets in self.state.tickets.items():
            self.processes[worker_id].tickets += tickets
        self.state.tickets.clear()
        for client_id, messages in self.state.outbox.items():
            for message in messages:
                if isinstance(message, wire.Run):
                    assert all(isinstance(value, wire.Data) for value in message.values)
                    self.check_sending(self.state.workers[client_id], message.task)
                    self.processes[client_id].inbox.append(message)
                elif isinstance(message, wire.Exit):
                    self.processes[client_id].doomed = True
                elif isinstance(message, wire.Ready):
                    self.results[client_id, message.id] += 1
                    self.values[message.id] = message.value
        self.state.outbox.clear()

    def check_sending(self, worker, task_id):
        node, task = self.state.nodes[worker.launch.node_id], worker.tasks.get(task_id)
        if task is None:
            return
        assert node.alive
        if task.actor is None or task.is_constructor:
            assert node.accepts_work or task.shape.placement.group_id
        elif task.actor.spec.ordered and not task.attempt:
            line = task.actor.id, task.caller.id
            assert task_id > self.latest_call.get(line, 0)
            self.latest_call[line] = task_id
        if worker.grant not in self.grants:
            self.grants.add(worker.grant)
            assert all(worker.grant.pool.free[name] >= 0 for name, _ in worker.grant.needs)

    def execute(self, command):
        process = self.processes.get(getattr(command, "worker_id", None))
        if isinstance(command, signals.Recall) and process:
            count = len(process.tickets)
            process.tickets.clear()
            self.scheduler.feed(command.worker_id, [signals.Recalled(count)])
        elif isinstance(command, signals.KillWorker) and process:
            process.doomed = True
        elif isinstance(command, signals.DeleteFile):
            self.files.remove(command.path)

    def caller(self, number):
        busy = [key for key, process in self.processes.items() if process.running]
        return pick([*self.drivers, *self.drivers, *busy], number)

    def held_values(self, client_id):
        holds = sorted(self.state.clients[client_id].holds)
        return [key for key in holds if self.state.entries[key].guards is None]

    def call(self, client_id, spec, dependency, *, actor=0, count=1):
        definition = wire.Define(self.new_id(), spec)
        self.feed(client_id, definition)
        needed = pick(self.held_values(client_id), dependency) if dependency % 3 == 0 else None
        process = self.processes.get(client_id)
        parent = process.running.task if process and process.running else 0
        dependencies = (needed,) if needed else ()
        submits = [
            wire.Submit(self.new_id(), definition.id, b"", dependencies, parent, actor)
            for _ in range(count)
        ]
        for submit in submits:
            self.callers[submit.id], self.specs[submit.id] = client_id, spec
        return submits, wire.Counts([], [definition.id], [], [])

    def in_group(self, placement, number):
        if not self.groups or number % 3:
            return placement
        group_id = wire.hex_id(pick(self.groups, number))
        return Placement(placement.resources, placement.selectors, group_id=group_id)

    @rule(zone=st.sampled_from("abc"), cpus=st.integers(1, 3), gpus=st.integers(0, 2))
    def add_node(self, zone, cpus, gpus):
        if len(self.state.nodes) < (6 if self.state.can_grow else 2):
            number = self.state.new_number()
            gpu_ids = tuple(f"{number}-{i}" for i in range(gpus))
            node = signals.NodeAdded(number, {"CPU": cpus, "GPU": gpus}, gpu_ids, {"zone": zone})
            self.scheduler.add_node(node)
            self.feed(0)

    @precondition(lambda self: self.state.can_grow)
    @rule(node=picks, notice=st.sampled_from([None, 1.0]))
    def lose_node(self, node, notice):
        self.feed(self.drivers[0], wire.RemoveNode(1, pick(self.state.nodes, node), notice))

    @rule(
        who=picks,
        placement=placements,
        group=picks,
        dependency=picks,
        retries=st.sampled_from([0, 1, -1]),
        returns=st.sampled_from([1, 1, 1, 0, 2, STREAMING]),
        max_calls=st.sampled_from([0, 0, 0, 1]),
        count=st.sampled_from([1, 3, 12]),
    )
    def submit(self, who, placement, group, dependency, retries, returns, max_calls, count):
        placement = self.in_group(placement, group)
        spec = TaskSpec("f", "m.f", returns, retries, placement=placement, max_calls=max_calls)
        client_id = self.caller(who)
        submits, release = self.call(client_id, spec, dependency, count=count)
        self.submitted += [submit.id for submit in submits]
        self.feed(client_id, *submits, release)

    @rule(
        who=picks,
        placement=placements,
        group=picks,
        dependency=picks,
        restarts=st.sampled_from([0, 1, -1]),
        detached=st.booleans(),
        ordered=st.booleans(),
    )
    def create_actor(self, who, placement, group, dependency, restarts, detached, ordered):
        client_id = self.caller(who)
        spec = TaskSpec("A.__init__", "A.__init__", placement=self.in_group(placement, group))
        [submit], release = self.call(client_id, spec, dependency)
        life = ActorSpec("A", b"", detached=detached, max_restarts=restarts, ordered=ordered)
        self.actors.append(submit.id)
        self.submitted.append(submit.id)
        self.feed(client_id, wire.CreateActor(0, submit, life), release)

    @precondition(lambda self: self.actors)
    @rule(who=picks, actor=picks, dependency=picks, retries=st.integers(0, 1))
    def call_actor(self, who, actor, dependency, retries):
        client_id = self.caller(who)
        spec = TaskSpec("A.m", "A.m", max_retries=retries, method="m")
        actor_id = pick(self.actors[-3:], actor)
        submits, release = self.call(client_id, spec, dependency, actor=actor_id, count=2)
        self.submitted += [submit.id for submit in submits]
        self.feed(client_id, *submits, release)

    @precondition(lambda self: self.actors)
    @rule(actor=picks)
    def call_behind_a_call_that_waits(self, actor):
        self.submit(0, Placement(), 1, 1, 0, 1, 0, 1)
        self.call_actor(0, actor, 3 * len(self.held_values(self.drivers[0])) - 3, 0)
        self.call_actor(0, actor, 1, 0)

    @precondition(lambda self: self.actors)
    @rule(actor=picks, no_restart=st.booleans())
    def kill_actor(self, actor, no_restart):
        self.feed(self.drivers[0], wire.Kill(pick(self.actors, actor), no_restart))

    @rule(
        who=picks,
        bundles=st.lists(st.tuples(amounts.filter(bool), selectors), min_size=1, max_size=3),
        strategy=st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
    )
    def create_group(self, who, bundles, strategy):
        spec = GroupSpec(*map(tuple, zip(*bundles, strict=True)), strategy)
        self.groups.append(self.new_id())
        self.feed(self.caller(who), wire.CreateGroup(1, self.groups[-1], spec))

    @precondition(lambda self: self.groups)
    @rule(group=picks)
    def remove_group(self, group):
        self.feed(self.drivers[0], wire.RemoveGroup(1, pick(self.groups, group)))

    @precondition(lambda self: self.state.tasks)
    @rule(task=picks, force=st.booleans(), recursive=st.booleans())
    def cancel(self, task, force, recursive):
        task_id = pick(self.state.tasks, task)
        message = (
            wire.ForceCancel(1, task_id, recursive) if force else wire.Cancel(task_id, recursive)
        )
        actor = self.state.tasks[task_id].actor
        if actor is None or not (force or actor.id == task_id):
            self.cancelled.add(task_id)
        self.feed(self.drivers[0], message)
        for process in self.processes.values():
            if force and actor is None and process.running and process.running.task == task_id:
                assert process.doomed

    @rule(who=picks, which=picks)
    def release(self, who, which):
        client_id = self.caller(who)
        if object_id := pick(sorted(self.state.clients[client_id].holds), which):
            self.feed(client_id, wire.Counts([], [object_id], [], []))

    @rule(who=picks, inner=picks)
    def put(self, who, inner):
        client_id = self.caller(who)
        self.feed(client_id, wire.Put(self.new_id(), self.large_value(client_id, inner)))

    def large_value(self, client_id, inner):
        self.feed(client_id, wire.Allocate(1, 400, None))
        [path] = self.state.clients[client_id].segments
        self.files.add(path)
        held = pick(self.held_values(client_id), inner)
        return wire.Packed((held,) if held else (), (), path, ((0, 400, False),))

    @precondition(lambda self: self.processes)
    @rule(
        worker=picks,
        steps=st.integers(1, 8),
        outcome=st.sampled_from(["return"] * 4 + ["large", "raise", "retry", "yield"]),
    )
    def work(self, worker, steps, outcome):
        for step in range(steps):
            self.step(pick(self.processes, worker + step // 4), outcome)

    def step(self, worker_id, outcome):
        process = self.processes[worker_id]
        if not process.started:
            process.started = True
            self.feed(worker_id, signals.Spawned(worker_id), wire.Started())
        elif (run := process.running) is not None:
            task = self.state.tasks.get(run.task)
            if outcome == "yield" and task and task.stream:
                process.yielded += 1
                self.feed(
                    worker_id, wire.Yielded(run.task, process.yielded - 1, self.new_id(), b".")
                )
                return
            report = wire.Finished(run.task, [], self.now, self.now + 1e-5)
            if outcome in ("raise", "retry"):
                report.error = wire.Raised((), b"", "it failed")
                report.retryable = outcome == "retry" and bool(task) and not task.is_constructor
            elif task and not task.is_constructor:
                report.values = [b"."] * abs(task.definition.message.spec.num_returns)
                if outcome == "large" and report.values:
                    report.values[0] = self.large_value(worker_id, 0)
            process.running, process.yielded = None, 0
            self.feed(worker_id, wire.Blocked(False), report)
        process.take_next()

    @rule(retries=st.sampled_from([0, 1]), steps=st.integers(2, 4))
    def fill_a_pipeline(self, retries, steps):
        placement = Placement((("CPU", 1.0),))
        self.submit(0, placement, 1, 1, retries, 1, 0, 12)
        for worker_id in [*self.state.leased] * steps:
            self.step(worker_id, "return")

    @precondition(lambda self: self.processes)
    @rule(worker=picks, blocked=st.booleans())
    def block(self, worker, blocked):
        worker_id = pick(self.processes, worker)
        if self.processes[worker_id].running:
            self.feed(worker_id, wire.Blocked(blocked))
            worker = self.state.workers[worker_id]
            lends = blocked and worker.actor is None
            assert worker.grant.lent_cpu == lends * dict(worker.grant.needs).get("CPU", 0)

    @precondition(lambda self: self.processes)
    @rule(worker=picks)
    def crash(self, worker):
        self.exit(pick(self.processes, worker))

    def exit(self, worker_id):
        process = self.processes.pop(worker_id)
        self.feed(worker_id, signals.Exited("died", len(process.tickets)))

    @rule()
    def reap(self):
        while doomed := [key for key, process in self.processes.items() if process.doomed]:
            self.exit(doomed[0])

    @rule()
    def replace_driver(self):
        self.feed(self.drivers.pop(), signals.Left(None))
        self.drivers.append(self.join())

    @rule(seconds=st.sampled_from([0.03, 0.3, 6.0]))
    def pass_time(self, seconds):
        self.now += seconds
        self.feed(self.drivers[0], wire.ListPending(1))

    @invariant()
    def resources_are_conserved(self):
        state = self.state
        grants = [worker.grant for worker in state.workers.values() if worker.grant]
        pools = [node.pool for node in state.nodes.values()]
        for group in state.groups.values():
            grants += filter(None, group.reserved)
            pools += filter(None, group.pools)
        for pool in pools:
            units, gpus = Counter(pool.free), Counter(pool.free_gpus)
            for grant in (grant for grant in grants if grant.pool is pool):
                units.update(dict(grant.needs))
                units["CPU"] -= grant.lent_cpu
                gpus.update(dict(grant.gpus))
            assert (units, gpus) == (Counter(pool.total), Counter(pool.gpus))
            # Only CPUs can be overdrawn, by a blocked task that wakes.
            assert all(free >= 0 for name, free in pool.free.items() if name != "CPU")
            assert all(free >= 0 for free in pool.free_gpus.values())

    @invariant()
    def placements_hold(self):
        state = self.state
        for worker in state.workers.values():
            labels = state.nodes[worker.launch.node_id].labels
            for task in worker.tasks.values():
                assert (task.state, task.worker, bool(worker.grant)) == (SENT, worker, True)
                if task.actor is None or task.is_constructor:
                    assert any(each.matches(labels) for each in task.shape.placement.selectors)
                    assert worker.grant.needs == task.shape.needs
        for group in state.groups.values():
            placed = [(i, pool.node_id) for i, pool in enumerate(group.pools) if pool]
            assert all(group.spec.selectors[i].matches(state.nodes[n].labels) for i, n in placed)
            distinct = len({node for _, node in placed})
            assert group.spec.strategy != "STRICT_PACK" or distinct <= 1
            assert group.spec.strategy != "STRICT_SPREAD" or distinct == len(placed)

    @invariant()
    def nothing_ends_twice(self):
        assert set(self.results.values()) <= {1}
        assert set(self.attempts_ended.values()) <= {1}

    @invariant()
    def whoever_holds_an_ended_task_has_its_result(self):
        state = self.state
        for task_id, caller_id in self.callers.items():
            caller = state.clients.get(caller_id)
            has_ended = task_id not in state.tasks and task_id not in self.actors
            if has_ended and caller and task_id in caller.holds:
                assert self.results[caller_id, task_id] == 1
        for task_id in self.cancelled & self.values.keys():
            assert self.values[task_id].kind == "TaskCancelledError"

    @invariant()
    def retries_and_restarts_are_used_up_and_no_more(self):
        for task in self.state.tasks.values():
            if not task.is_constructor and (limit := self.specs[task.id].max_retries) != -1:
                assert task.attempt - task.free_attempts <= limit
        for actor in self.state.actors.values():
            limit = actor.spec.max_restarts
            assert limit == -1 or actor.restarts - actor.free_restarts <= limit
        for task_id in self.values.keys() & self.specs.keys():
            if getattr(self.values[task_id], "kind", None) == "WorkerCrashedError":
                assert self.attempts_ended[task_id, self.specs[task_id].max_retries]

    @invariant()
    def the_scheduler_knows_what_each_worker_has(self):
        for worker_id, process in self.processes.items():
            worker = self.state.workers[worker_id]
            assert self.state.nodes[worker.launch.node_id].alive or process.doomed
            if not process.for_actor:
                waiting = [run for run in process.inbox if run.ticket in process.tickets]
                runs = filter(None, [process.running, *waiting])
                assert [run.task for run in runs] == list(worker.tasks)

    @invariant()
    def every_pin_has_a_reason(self):
        state, pins = self.state, Counter()
        for client in state.clients.values():
            pins.update(client.holds)
        for entry in state.entries.values():
            pins.update(objects.contents(entry.value))
        constructors = [actor.constructor for actor in state.actors.values()]
        for task in [t for t in state.tasks.values() if not t.is_constructor] + constructors:
            pins.update([task.definition.id, *tasks.inputs(task)])
            if task.actor and not task.is_constructor and task.actor.id in state.entries:
                pins[task.actor.id] += 1
        assert {key: entry.pins for key, entry in state.entries.items()} == pins

    def run_until_quiet(self):
        for _ in range(10_000):
            self.reap()
            busy = [
                key
                for key, process in self.processes.items()
                if not process.started
                or process.running
                or (process.inbox if process.for_actor else process.tickets)
            ]
            if not busy:
                return
            self.step(busy[0], "return")
        raise AssertionError("the work never ends")

    def teardown(self):
        if not hasattr(self, "drivers"):
            return
        state = self.state
        self.run_until_quiet()
        # With nothing running, whatever still waits must be unable to start.
        for queue in state.queues.values():
            assert acquire(state, queue.shape) is None
            assert queue.possible or state.can_grow or queue.shape.placement.group_id

        # Once the actors and the jobs have ended, nothing at all is left.
        for actor_id in self.actors:
            self.feed(self.drivers[0], wire.Kill(actor_id, True))
        for driver in self.drivers:
            self.feed(driver, signals.Left(None))
        for _ in range(3):
            self.run_until_quiet()
            self.now += 10
            self.feed(0)
        self.reap()
        self.resources_are_conserved()
        self.nothing_ends_twice()
        assert {task_id for task_id, _ in self.attempts_ended} == set(self.submitted)
        left = (state.tasks, state.entries, state.workers, state.actors, state.queues, self.files)
        assert not any(left), left
        assert all(node.pool.free == node.pool.total for node in state.nodes.values())


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(
    max_examples=int(os.environ.get("SUNGLINT_TEST_EXAMPLES", "100")),
    stateful_step_count=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
