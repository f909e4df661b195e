"""ActorPool, Queue, as_completed and map_unordered."""

import asyncio
import itertools
import os
import queue

import pytest

import sunglint as ray
from sunglint.exceptions import ActorDiedError, RayActorError
from sunglint.util import ActorPool, as_completed, map_unordered
from sunglint.util.queue import Empty, Full, Queue

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Worker:
    def run(self, value):
        return value() if callable(value) else value * 2


def run(actor, value):
    return actor.run.remote(value)


@pytest.fixture
def pool(spawn):
    return ActorPool([spawn(Worker), spawn(Worker)])


@pytest.fixture
def make_queue():
    queues = []

    def make_queue(*args, **kwargs):
        queues.append(Queue(*args, **kwargs))
        return queues[-1]

    yield make_queue
    for each in queues:
        each.shutdown(force=True)


def test_a_pool_maps_over_all_of_its_actors(pool):
    assert list(pool.map(run, range(20))) == list(range(0, 40, 2))
    assert len(set(pool.map(run, [lambda: os.getpid()] * 4))) == 2
    for value in "abc":
        pool.submit(run, value)
    assert sorted(pool.map_unordered(run, iter(range(5)))) == [0, 2, 4, 6, 8]
    with pytest.raises(StopIteration):
        pool.get_next()


def test_a_pool_gives_results_in_either_order_and_times_out(pool, signals):
    for value in (lambda: signals.wait("go"), "a", "b"):
        pool.submit(run, value)
    assert not pool.has_free()
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.01)
    assert pool.get_next_unordered() == "aa"
    signals.send("go", "slow")
    assert [pool.get_next(), pool.get_next()] == ["slow", "bb"]
    for take in (pool.get_next, pool.get_next_unordered):
        pool.submit(run, lambda: signals.wait("never"))
        with pytest.raises(TimeoutError, match="dropped"):
            take(timeout=0.01, ignore_if_timedout=True)
        assert not pool.has_next()


def test_a_pool_keeps_its_actors_through_errors(pool):
    with pytest.raises(TypeError, match="must return a ref"):
        pool.submit(lambda actor, value: value, 1)
    pool.submit(run, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    pairs = pool.map_unordered(lambda a, v: a.run.options(num_returns=2).remote(v), [[1]])
    assert list(pairs) == [[1, 1]]
    first, second, third = (pool.pop_idle() for _ in range(3))
    assert (first != second, bool(second), third) == (True, True, None)
    pool.push(first)
    with pytest.raises(ValueError, match="already"):
        pool.push(first)


def test_a_pool_whose_actors_have_died_keeps_its_values_and_says_so(spawn, signals):
    pool = ActorPool([spawn(Worker)])
    pool.submit(run, signals.crash)
    pool.submit(run, 21)
    with pytest.raises(ActorDiedError):
        pool.get_next()
    assert pool.has_next()
    with pytest.raises(RayActorError, match="push"):
        pool.get_next()
    pool.push(spawn(Worker))
    assert pool.get_next() == 42


def test_a_queue_is_first_in_first_out_and_bounded(make_queue):
    items = make_queue(maxsize=2)
    assert (items.empty(), items.full()) == (True, False)
    items.put(None)
    items.put("b", timeout=0)
    assert (len(items), items.qsize(), items.full()) == (2, 2, True)
    for arguments in ({"block": False}, {"timeout": 0.01}):
        with pytest.raises(Full):
            items.put("c", **arguments)
    assert [items.get(timeout=0), items.get_nowait()] == [None, "b"]
    for arguments in ({"block": False}, {"timeout": 0.01}):
        with pytest.raises(queue.Empty):
            items.get(**arguments)
    with pytest.raises(ValueError, match="timeout"):
        items.get(timeout=-1)


def test_a_queue_takes_and_gives_a_batch_whole_or_not_at_all(make_queue):
    items = make_queue(maxsize=3)
    items.put_nowait_batch(letter for letter in "ab")
    with pytest.raises(Full):
        items.put_nowait_batch("cd")
    with pytest.raises(Empty):
        items.get_nowait_batch(3)
    assert items.get_nowait_batch(2) == ["a", "b"]


def test_a_queue_carries_items_between_tasks(make_queue):
    items = make_queue(maxsize=1, actor_options={"num_cpus": 0})
    consumer = call.remote(lambda items: [items.get() for _ in range(20)], items)
    call.remote(lambda items: [items.put(i) for i in range(20)], items)
    assert ray.get(consumer, timeout=30) == list(range(20))
    actor = items.actor
    items.shutdown()
    with pytest.raises(RayActorError):
        ray.get(actor.__ray_ready__.remote(), timeout=30)
    with pytest.raises(RuntimeError, match="shut down"):
        items.put(1)


def test_a_get_that_is_given_up_does_not_swallow_the_next_item(make_queue):
    items = make_queue()

    async def main():
        assert items.empty()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(items.get_async(), 0.05)
        with pytest.raises(Empty):
            await items.get_async(timeout=0.3)
        await items.put_async("kept")
        return await items.get_async(timeout=10)

    assert asyncio.run(main()) == "kept"


def test_as_completed_yields_what_is_ready_first(signals):
    slow, quick = call.remote(signals.wait, "go"), call.remote(str, "quick")
    results = as_completed([slow, quick], chunk_size=1)
    assert next(results) == "quick"
    signals.send("go", "slow")
    assert list(results) == ["slow"]
    assert list(as_completed((slow, quick), yield_obj_refs=True)) == [slow, quick]


def test_map_unordered_reads_no_further_ahead_than_its_limit():
    double, counter = ray.remote(lambda x: 2 * x), itertools.count()
    assert sorted(map_unordered(double, range(25), backpressure_size=4)) == list(range(0, 50, 2))
    next(map_unordered(double, counter, backpressure_size=4))
    assert next(counter) == 4
