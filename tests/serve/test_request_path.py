"""Routers and replica servers over real sockets, in one process and without an engine."""

import asyncio
import os
import pickle
import socket
import struct
import tempfile

import cloudpickle
import numpy as np
import pytest
import uvloop

from sunglint.exceptions import ActorDiedError
from sunglint.serve._definition.settings import BackpressureConfig
from sunglint.serve._definition.specs import DeploymentSpec
from sunglint.serve._replica.server import ReplicaServer
from sunglint.serve._replica.user_code import UserCode
from sunglint.serve._routing import router as _router
from sunglint.serve._routing import wire as _wire
from sunglint.serve._routing.link import Call, next_call_id
from sunglint.serve._routing.router import Router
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
from sunglint.serve.exceptions import BackPressureError, DeploymentUnavailableError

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
        code = UserCode(DeploymentSpec("D", cloudpickle.dumps((dict, (), {}))))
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
    def __init__(self, router, key, model_id="", session_id=""):
        arguments = pickle.dumps(([key], {}))
        head = next_call_id(), "id", "", model_id, session_id
        super().__init__(_wire.HandleCall(*head, "handle", False, arguments, []), 0)
        self.outcome = asyncio.get_running_loop().create_future()
        router.submit(self)

    def on_reply(self, reply):
        self.outcome.set_result(pickle.loads(reply.value))

    def on_error(self, error):
        self.outcome.set_exception(error)


def table(*routes, secret=SECRET, deleted=False, **settings):
    deployments = {} if deleted else {"D": DeploymentRoute(**settings)}
    return Table(0, secret, {"app": AppRoutes("/", "D", "v", deployments, routes)})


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


def test_a_call_that_a_stalled_replica_reads_after_it_was_given_up_runs_only_elsewhere(run):
    async def scenario(replica):
        a, b = await replica("a", 1), await replica("b", 1)
        caller = router(a)
        await until(lambda: caller._pool.open)
        stalled = a.callers[0]
        stalled._transport.pause_reading()
        call = Pending(caller, "once")
        call.link.flush()
        caller.apply(table(b.route()))
        await until(lambda: b.running)
        stalled._transport.resume_reading()
        await a.server.deserted()
        b.finish("once")
        assert (await call.outcome, a.seen) == ("b", [])

    run(scenario)


def test_a_strange_model_id_does_not_keep_callers_from_a_replica(run):
    async def scenario(replica):
        a = await replica("a", 1)
        a.server.announce_models(["\ud800", np.str_("numpy")])
        caller = router(a)
        await until(lambda: caller._pool.open)
        assert [link.models for link in caller._pool.open] == [{"?", "numpy"}]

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


@pytest.mark.parametrize("greeting", [b"", os.urandom(64)], ids=["no proof", "wrong proof"])
def test_nothing_is_decoded_or_kept_of_a_peer_that_has_not_proved_itself(run, greeting):
    async def scenario(replica):
        a = await replica("a", 1)
        reader, writer = await asyncio.open_connection(*a.address.tcp)
        arguments = pickle.dumps((["x" * 64], {}))
        call = _wire.HandleCall(0, "", "", "", "", "handle", False, arguments, [])
        writer.write(greeting + _wire.frame(call) + struct.pack("<I", 2**31))
        assert len(await reader.read()) == 64  # Its challenge and its proof, and then the end.
        writer.close()
        assert (a.seen, a.callers[0].authenticated, a.callers[0].closed) == ([], False, True)

    run(scenario)


@pytest.mark.parametrize("ending", ["in good order", "with a reset"])
def test_across_machines_an_unstarted_call_moves_only_if_it_surely_never_ran(run, ending):
    async def scenario(replica):
        a, b = await replica("a", 2), await replica("b", 2)
        caller = router(a, node_id="another machine")
        inside = Pending(caller, "inside")
        await until(lambda: inside.started)
        transport = a.callers[0]._transport
        transport.pause_reading()
        unread = Pending(caller, "unread")
        unread.link.flush()
        caller.apply(table(a.route(Audience.NOBODY), b.route()))
        if ending == "in good order":
            transport.write_eof()
        else:
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )
            transport.abort()
        with pytest.raises(ActorDiedError):
            await inside.outcome
        if ending == "in good order":
            await until(lambda: b.seen == ["unread"])
        else:
            with pytest.raises(ActorDiedError):
                await unread.outcome

    run(scenario)


def rejected(calls):
    return [
        key for key, call in enumerate(calls) if call.outcome.done() and call.outcome.exception()
    ]


def test_a_full_queue_rejects_at_once_but_calls_that_wait_for_a_connection_are_not_queued(run):
    async def scenario(replica):
        a, b = await replica("a", 2), await replica("b", 1)
        reply = BackpressureConfig(status_code=429, retry_after_s=3)
        caller = router(a, b, max_queued_requests=2, backpressure=reply)
        calls = [Pending(caller, key) for key in range(7)]
        assert rejected(calls) == [5, 6]
        await until(lambda: len(a.running) + len(b.running) == 3)
        assert rejected(calls) == [5, 6]
        error = caller.refusal()
        assert isinstance(error, BackPressureError)
        assert (error.num_queued_requests, error.status_code, error.retry_after_s) == (2, 429, 3)
        caller.cancel(calls[4])
        assert caller.refusal() is None

    run(scenario)


def test_calls_that_a_full_replica_sends_back_count_against_the_queue(run):
    async def scenario(replica):
        a = await replica("a", 3)
        other = router(a)
        for key in "xyz":
            Pending(other, key)
        await until(lambda: len(a.running) == 3)
        caller = router(a, max_queued_requests=1)
        calls = [Pending(caller, key) for key in range(4)]
        await until(lambda: rejected(calls) == [1, 2, 3])
        a.finish("x")
        await until(lambda: 0 in a.running)

    run(scenario)


def test_calls_wait_while_there_is_no_replica_and_the_meter_knows_at_once(run, monkeypatch):
    class Meter:
        def __init__(self, app, deployment):
            self.queued = self.unread = self.rejected = 0

        def set(self, count):
            self.queued = count

        def sent(self):
            self.unread += 1

        def read(self):
            self.unread -= 1

        def reject(self):
            self.rejected += 1

    monkeypatch.setattr(_router, "QueueMeter", Meter)

    async def scenario(replica):
        caller = router(autoscales=True, max_queued_requests=3)
        assert rejected([Pending(caller, key) for key in range(4)]) == [3]
        assert vars(caller.meter) == {"queued": 3, "unread": 0, "rejected": 1}
        a = await replica("a", 1)
        a.limit = 2  # So that it refuses one.
        caller.apply(table(a.route(), autoscales=True))
        await until(lambda: a.server.slots._line)
        await until(lambda: vars(caller.meter) == {"queued": 2, "unread": 0, "rejected": 1})
        assert a.seen == [0]

    run(scenario)


def test_a_limit_can_rise_and_fall_while_calls_run(run):
    async def scenario(replica):
        a = await replica("a", 1)
        callers = router(a), router(a)
        calls = [Pending(callers[key % 2], key) for key in range(12)]
        await until(lambda: a.running)
        a.limit = 4
        a.server.set_limit(4)
        for caller in callers:
            caller.apply(table(a.route()))
        await until(lambda: len(a.running) == 4)
        a.server.set_limit(2)  # The callers have not heard yet.
        a.peak = 0
        for count in range(12):
            await until(lambda count=count: len(a.running) >= min(2, 12 - count))
            a.finish(next(iter(a.running)))
        await asyncio.gather(*(call.outcome for call in calls))
        assert a.peak == 2

    run(scenario)


def test_all_callers_send_a_new_model_to_one_replica_and_the_next_to_another(run, monkeypatch):
    monkeypatch.setattr(_router, "_PATIENCE_S", 60)

    async def scenario(replica):
        replicas = [await replica(name, 8) for name in "abc"]
        callers = [router(*replicas) for _ in range(3)]
        for count, model_id in enumerate(["m", "n", "o"], 1):
            for key in range(6):
                Pending(callers[key % 3], (model_id, key), model_id)
            await until(lambda n=count: sum(len(each.seen) for each in replicas) == 6 * n)
        assert sorted([model for model, _ in each.seen] for each in replicas) == [
            [model] * 6 for model in "mno"
        ]

    run(scenario)


def test_a_call_waits_a_while_for_its_models_replica_and_holds_up_no_other(run, monkeypatch):
    monkeypatch.setattr(_router, "_PATIENCE_S", 60)

    async def scenario(replica):
        a, b, c = [await replica(name, 1) for name in "abc"]
        b.server.announce_models(["m"])
        caller = router(a, b, c)
        for key in range(4):
            Pending(caller, key, "m")
        plain = Pending(caller, "plain")
        await until(lambda: b.running and (a.running or c.running))
        (a if a.running else c).finish("plain")
        await plain.outcome
        b.finish(0)
        await until(lambda: b.running)
        assert (b.seen, a.seen + c.seen) == ([0, 1], ["plain"])
        caller._backlog.lines["m"].since -= 59.99
        caller.advance()
        await until(lambda: a.running or c.running)
        assert ([*a.running, *c.running], caller._backlog.size) == ([2], 1)

    run(scenario)


def test_a_session_keeps_its_replica_in_every_process_unless_that_is_full(run, monkeypatch):
    monkeypatch.setattr(_router, "_PATIENCE_S", 60)

    async def scenario(replica):
        replicas = [await replica(name, 1) for name in "abc"]

        async def homes(caller):
            found = []
            for key in range(12):
                call = Pending(caller, key, session_id=f"user {key}")
                await until(lambda: any(each.running for each in replicas))
                next(each for each in replicas if each.running).finish(key)
                found.append(await call.outcome)
            return found

        first = await homes(router(*replicas))
        assert (set(first), await homes(router(*replicas[::-1]))) == (set("abc"), first)
        after = await homes(router(*replicas[:2]))
        assert {old for old, new in zip(first, after, strict=True) if old != new} == {"c"}
        caller = router(*replicas)
        for key in range(3):
            Pending(caller, key, session_id="user 0")
        await until(lambda: all(each.running for each in replicas))

    run(scenario)
