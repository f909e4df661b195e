"""Async actors, threaded actors and concurrency groups."""

import asyncio
import threading

import pytest

import sunglint as ray

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
class Async:
    def __init__(self):
        self.opened = asyncio.Event()
        self.running = self.peak = 0

    async def enter(self):
        self.running += 1
        self.peak = max(self.peak, self.running)
        await self.opened.wait()
        await asyncio.sleep(0.01)
        self.running -= 1
        return self.peak

    async def open_at(self, count):
        while self.running < count:
            await asyncio.sleep(0.001)
        self.opened.set()

    def plain(self):
        return id(asyncio.get_running_loop())

    async def run(self, function, *args):
        return await function(*args)


def test_an_async_actor_runs_many_calls_at_once(spawn):
    actor = spawn(Async)
    refs = [actor.enter.remote() for _ in range(200)]
    actor.open_at.remote(200)
    assert ray.get(refs, timeout=30) == [200] * 200


def test_max_concurrency_limits_an_async_actor(spawn):
    actor = spawn(Async.options(max_concurrency=3))
    ray.get(actor.open_at.remote(0))
    assert max(ray.get([actor.enter.remote() for _ in range(30)])) == 3


def test_plain_and_async_methods_share_one_loop(spawn):
    async def loop_id():
        return id(asyncio.get_running_loop())

    actor = spawn(Async)
    assert ray.get(actor.plain.remote()) == ray.get(actor.run.remote(loop_id))


def test_an_async_method_can_await_tasks_and_its_own_actor(spawn):
    async def fan_out():
        me = ray.get_runtime_context().current_actor
        with_error = ray.remote(lambda: 1 / 0).remote()
        results = await asyncio.gather(me.open_at.remote(0), ray.put(2))
        assert results == [None, 2]
        await with_error

    with pytest.raises(ZeroDivisionError):
        ray.get(spawn(Async).run.remote(fan_out), timeout=30)


def test_interleaved_async_calls_each_know_their_own_task(spawn):
    async def task_id():
        await asyncio.sleep(0.01)
        return ray.get_runtime_context().get_task_id()

    actor = spawn(Async)
    refs = [actor.run.remote(task_id) for _ in range(5)]
    assert ray.get(refs) == [ref.task_id().hex() for ref in refs]


def test_a_constructor_can_start_a_background_task(spawn):
    @ray.remote
    class Ticker:
        def __init__(self):
            self.tick = asyncio.get_event_loop().create_task(asyncio.sleep(0, "ticked"))

        async def read(self):
            return await self.tick

    assert ray.get(spawn(Ticker).read.remote(), timeout=30) == "ticked"


def test_a_threaded_actor_runs_exactly_max_concurrency_calls_at_once(spawn):
    @ray.remote(max_concurrency=3)
    class Threaded:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            self.barrier.wait(30)
            return threading.get_ident(), ray.get_runtime_context().get_task_id()

    actor = spawn(Threaded)
    refs = [actor.meet.remote() for _ in range(12)]
    threads, task_ids = zip(*ray.get(refs), strict=True)
    assert len(set(threads)) == 3
    assert list(task_ids) == [ref.task_id().hex() for ref in refs]


def test_a_concurrency_group_answers_while_the_main_thread_is_busy(spawn, signals, capabilities):
    @ray.remote(concurrency_groups={"control": 1})
    class Trainer:
        def train(self):
            signals.send("training")
            signals.wait("stop")
            return threading.current_thread() is threading.main_thread()

        @ray.method(concurrency_group="control")
        def health(self):
            return "ok"

        def stop(self):
            signals.send("stop")

    trainer = spawn(Trainer)
    training = trainer.train.remote()
    signals.wait("training")
    assert ray.get(trainer.health.remote(), timeout=30) == "ok"
    trainer.stop.options(concurrency_group="control").remote()
    assert ray.get(training, timeout=30) == capabilities.groups_leave_main_thread
    with pytest.raises(ValueError, match="contrl"):
        trainer.stop.options(concurrency_group="contrl")


def test_a_full_group_of_an_async_actor_does_not_block_the_others(spawn, signals):
    @ray.remote(concurrency_groups={"slow": 2})
    class Server:
        @ray.method(concurrency_group="slow")
        async def slow(self):
            signals.send("entered")
            while not signals.values("go"):
                await asyncio.sleep(0.005)

        async def ping(self):
            return len(signals.values("entered"))

    server = spawn(Server)
    refs = [server.slow.remote() for _ in range(4)]
    signals.wait("entered", 2)
    assert ray.get(server.ping.remote(), timeout=30) == 2
    signals.send("go")
    ray.get(refs, timeout=30)
