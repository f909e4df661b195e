"""Routers and replica servers over real sockets, in one process and without an engine."""

import asyncio
import os
import pickle
import tempfile

import cloudpickle
import pytest
import uvloop

from sunglint.exceptions import ActorDiedError
from sunglint.serve._definition.specs import DeploymentSpec
from sunglint.serve._replica.server import ReplicaServer
from sunglint.serve._replica.user_code import UserCode
from sunglint.serve._routing import router as _router
from sunglint.serve._routing import wire as _wire
from sunglint.serve._routing.router import Call, Router, next_call_id
from sunglint.serve._routing.slots import Slots
from sunglint.serve._routing.table import (
    Address,
    AppRoutes,
    Audience,
    DeploymentRoute,
    Destination,
    ReplicaRoute,
    Table,
)
from sunglint.serve.exceptions import DeploymentUnavailableError

SECRET = b"s" * 32


class Replica:
    """A replica whose every call waits until the test finishes it."""

    def __init__(self, name, limit):
        self.name, self.limit = name, limit
        self.running, self.seen, self.peak = {}, [], 0
        self.callers = []

    async def handle(self, key):
        self.seen.append(key)
        self.running[key] = asyncio.Event()
        self.peak = max(self.peak, len(self.running))
        await self.running[key].wait()
        return self.name

    def finish(self, key):
        self.running.pop(key).set()

    async def listen(self, folder):
        code = UserCode(DeploymentSpec("D", cloudpickle.dumps((dict, (), {}, None))))
        code.instance = self
        self.server = ReplicaServer(code, self.limit, SECRET)
        loop, path = asyncio.get_running_loop(), os.path.join(folder, self.name)
        self.listeners = [
            await loop.create_unix_server(self.accept, path),
            await loop.create_server(self.accept, "127.0.0.1", 0),
        ]
        self.address = Address("here", path, self.listeners[1].sockets[0].getsockname())
        return self

    def accept(self):
        self.callers.append(self.server.accept())
        return self.callers[-1]

    def die(self):
        for each in self.listeners + self.callers:
            each.close()

    def route(self, audience=Audience.ANYONE):
        return ReplicaRoute(self.name, "D", "v", True, audience, self.address, self.limit)


class Pending(Call):
    def __init__(self, router, key):
        arguments = pickle.dumps(([key], {}))
        super().__init__(
            _wire.HandleCall(next_call_id(), "id", "", "", "", "handle", False, arguments, []), 0
        )
        self.outcome = asyncio.get_running_loop().create_future()
        router.submit(self)

    def on_reply(self, reply):
        self.outcome.set_result(pickle.loads(reply.value))

    def on_error(self, error):
        self.outcome.set_exception(error)


def table(*routes, secret=SECRET, deleted=False):
    return Table(
        0, secret, {"app": AppRoutes("/", "D", "v", {} if deleted else {"D": DeploymentRoute()}, routes)}
    )


def router(*replicas, node_id="here", **options):
    made = Router(Destination("app", "D"), node_id)
    made.apply(table(*(each.route() for each in replicas), **options))
    return made


async def until(check):
    while not check():
        await asyncio.sleep(0.001)


@pytest.fixture
def run():
    """Runs `scenario(replica)`, where `await replica(name, limit)` starts one."""
    replicas = []

    async def main(scenario, folder):
        async def replica(name, limit):
            replicas.append(await Replica(name, limit).listen(folder))
            return replicas[-1]

        try:
            await asyncio.wait_for(scenario(replica), 20)
        finally:
            for each in replicas:
                each.die()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield lambda scenario: uvloop.run(main(scenario, folder))


@pytest.mark.parametrize("node_id", ["here", "another machine"])
def test_many_callers_keep_every_slot_busy_and_never_exceed_the_limit(run, node_id):
    async def scenario(replica):
        a, b = await replica("a", 2), await replica("b", 3)
        routers = [router(a, b, node_id=node_id) for _ in range(4)]
        calls = [Pending(routers[key % 4], key) for key in range(60)]
        for left in range(60, 0, -1):
            await until(lambda left=left: len(a.running) + len(b.running) == min(left, 5))
            busy = a if a.running and (left % 2 or not b.running) else b
            busy.finish(next(iter(busy.running)))
        await asyncio.gather(*(call.outcome for call in calls))
        assert (a.peak, b.peak, sorted(a.seen + b.seen)) == (2, 3, list(range(60)))

    run(scenario)


def test_a_caller_with_a_backlog_does_not_starve_another(run):
    async def scenario(replica):
        a = await replica("a", 1)
        greedy, modest = router(a), router(a)
        for key in range(10):
            Pending(greedy, key)
        await until(lambda: a.running)
        Pending(modest, "modest")
        await until(lambda: a.server.slots._line)
        for count in range(1, 4):
            a.finish(a.seen[-1])
            await until(lambda count=count: len(a.seen) > count)
        assert a.seen == [0, "modest", 1, 2]

    run(scenario)


def test_a_slot_held_for_a_caller_that_leaves_passes_to_the_next_in_line():
    offers = []
    slots = Slots(1, offers.append)
    assert [slots.acquire(caller) for caller in "abc"] == [True, False, False]
    slots.release()
    assert (offers, slots.acquire("a")) == (["b"], False)
    slots.leave("b")
    assert (offers, slots.acquire("c")) == (["b", "c"], True)


def test_when_a_replica_dies_only_the_calls_that_it_started_fail(run):
    async def scenario(replica):
        a, b = await replica("a", 2), await replica("b", 2)
        caller = router(a)
        inside = Pending(caller, "inside")
        await until(lambda: a.running)
        a.die()
        unread = Pending(caller, "unread")
        assert unread.link is not None
        with pytest.raises(ActorDiedError, match="Replica a of deployment 'D'"):
            await inside.outcome
        caller.apply(table(b.route()))
        await until(lambda: b.running)
        b.finish("unread")
        assert (await unread.outcome, a.seen, b.seen) == ("b", ["inside"], ["unread"])

    run(scenario)


def test_a_call_to_a_replica_that_vanished_in_silence_fails_when_the_table_says_so(run):
    async def scenario(replica):
        a = await replica("a", 1)
        caller = router(a, node_id="another machine")
        call = Pending(caller, 0)
        await until(lambda: a.running)
        caller.apply(table())
        with pytest.raises(ActorDiedError):
            await call.outcome

    run(scenario)


def test_a_deleted_deployment_finishes_its_queue_and_refuses_new_calls(run):
    async def scenario(replica):
        a = await replica("a", 1)
        caller = router(a)
        accepted = [Pending(caller, key) for key in range(3)]
        await until(lambda: a.running)
        caller.apply(table(a.route(Audience.NOBODY), deleted=True))
        with pytest.raises(DeploymentUnavailableError, match="deleted"):
            await Pending(caller, "late").outcome
        for key, call in enumerate(accepted):
            await until(lambda: a.running)
            a.finish(key)
            assert await call.outcome == "a"
        await a.server.deserted()

    run(scenario)


@pytest.mark.parametrize("node_id", ["here", "another machine"])
def test_a_caller_with_the_wrong_secret_gets_an_error_and_runs_nothing(run, node_id, monkeypatch):
    monkeypatch.setattr(_router, "_RECONNECT_S", 0.001)

    async def scenario(replica):
        a = await replica("a", 1)
        with pytest.raises(DeploymentUnavailableError, match="can be reached"):
            await Pending(router(a, node_id=node_id, secret=b"wrong"), 0).outcome
        assert a.seen == []
        assert {caller.authenticated for caller in a.callers} == {False}

    run(scenario)
