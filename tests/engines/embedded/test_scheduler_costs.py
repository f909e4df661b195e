"""What the pure scheduler keeps, and how much it does, as a session goes on."""

import gc
import itertools
from unittest import mock

from sunglint.core.labels import ANY_NODE
from sunglint.core.specs import ActorSpec, Environment, GroupSpec, Placement, TaskSpec
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import Scheduler, journal, placement, signals
from sunglint.engines.embedded.scheduler.model import Actor
from sunglint.engines.embedded.scheduler.state import State

ids = itertools.count(1 << wire.COUNTER_BITS)


class Session:
    def __init__(self, *nodes):
        self.state = State("host", "/memory", "/disk", 1000, can_grow=True)
        self.scheduler = Scheduler(self.state)
        for resources in nodes:
            self.scheduler.add_node(signals.NodeAdded(self.state.new_number(), resources, (), {}))
        context = wire.JobContext("test", b"/", (), "space", Environment(), True)
        self.driver = self.scheduler.join(signals.Joined(1, context))

    def feed(self, sender, *events):
        self.scheduler.feed(sender, events)
        self.scheduler.decide()
        journal.successes(self.state)

    def finish_oldest_task(self):
        worker = next(iter(self.state.leased.values()))
        if not worker.started:
            self.feed(worker.id, wire.Started())
        self.feed(worker.id, wire.Finished(next(iter(worker.tasks)), [b"."], 0, 1))

    def finish_tasks(self):
        while self.state.leased:
            self.finish_oldest_task()


def task(**resources):
    spec = TaskSpec("f", "f", placement=Placement(tuple(resources.items())))
    definition = wire.Define(next(ids), spec)
    return definition, wire.Submit(next(ids), definition.id, b"", (), 0)


def group(size, cpus):
    return wire.CreateGroup(1, next(ids), GroupSpec(((("CPU", cpus),),) * size, (ANY_NODE,) * size))


def test_a_group_that_is_asked_for_after_its_job_has_ended_holds_nothing():
    session = Session({"CPU": 2})
    session.feed(session.driver, *task(CPU=1))
    [worker_id] = session.state.leased
    session.feed(worker_id, wire.Started())
    session.feed(session.driver, signals.Left(None))
    session.feed(worker_id, group(1, 2), signals.Exited("was killed"))
    assert all(node.pool.free == node.pool.total for node in session.state.nodes.values())


def test_a_dead_actor_is_freed_without_the_garbage_collector():
    session = Session({"CPU": 2})
    definition, constructor = task()
    actor_id = constructor.id
    gc.disable()
    try:
        create = wire.CreateActor(0, constructor, ActorSpec("Mayfly", b""))
        session.feed(session.driver, definition, create)
        [worker_id] = session.state.workers
        session.feed(worker_id, wire.Started(), wire.Finished(actor_id, [], 0, 1))
        session.feed(session.driver, wire.Counts([], [actor_id], [], []))
        session.feed(worker_id, signals.Exited("exited"))
        kept = [each for each in gc.get_objects() if type(each) is Actor]
    finally:
        gc.enable()
    assert "Mayfly" not in [actor.spec.class_name for actor in kept]


def test_tasks_that_each_need_another_amount_are_not_all_tried_at_every_turn():
    session = Session({"CPU": 2, "memory": 1e9})
    messages = [each for size in range(1, 301) for each in task(CPU=1, memory=size)]
    with mock.patch.object(placement, "acquire", wraps=placement.acquire) as acquire:
        session.feed(session.driver, *messages)
        session.finish_tasks()
    assert not session.state.tasks
    assert acquire.call_count < 10 * 300


def test_a_waiting_group_is_planned_again_only_when_its_chances_have_changed():
    session = Session(*[{"CPU": 3, "licence": 1}] * 3)
    session.feed(session.driver, group(4, 2))
    with mock.patch.object(placement, "plan_bundles", wraps=placement.plan_bundles) as plan:
        for _ in range(20):
            session.feed(session.driver, *task(licence=1))
            session.finish_tasks()
    assert plan.call_count <= 1


def test_a_wide_task_is_not_overtaken_for_ever_when_narrow_ones_end_one_at_a_time():
    session = Session({"CPU": 2})
    state = session.state
    session.feed(session.driver, *task(CPU=1), *task(CPU=1))
    definition, wide = task(CPU=2)
    session.feed(session.driver, definition, wide)
    for _ in range(60):
        if wide.id not in state.tasks:
            break
        state.now = state.wall = state.now + 1
        session.feed(session.driver, *task(CPU=1))
        session.finish_oldest_task()
    assert wide.id not in state.tasks


def test_cpus_set_aside_for_a_wide_task_come_back_while_a_long_one_runs():
    session = Session({"CPU": 2})
    state = session.state
    session.feed(session.driver, *task(CPU=1), *task(CPU=2))
    state.now = state.wall = 1.5
    definition, narrow = task(CPU=1)
    session.feed(session.driver, definition, narrow)
    assert state.tasks[narrow.id].worker is None
    state.now = state.wall = 2.6
    session.feed(session.driver)
    assert state.tasks[narrow.id].worker is not None


def test_many_kinds_of_request_stay_cheap_when_a_fraction_of_a_cpu_is_free():
    session = Session({"CPU": 2.5, "memory": 1e9})
    messages = [each for size in range(1, 301) for each in task(CPU=1, memory=size)]
    with mock.patch.object(placement, "acquire", wraps=placement.acquire) as acquire:
        session.feed(session.driver, *messages)
        session.finish_tasks()
    assert not session.state.tasks
    assert acquire.call_count < 10 * 300
