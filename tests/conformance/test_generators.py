"""Generators, whose items arrive while they run."""

import asyncio

import numpy as np
import pytest

import sunglint as ray
from sunglint.exceptions import ActorDiedError, TaskCancelledError, WorkerCrashedError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def produce(steps):
    for step in steps:
        yield step() if callable(step) else step


@ray.remote
class Producer:
    def produce(self, steps):
        for step in steps:
            yield step() if callable(step) else step


@ray.remote
class AsyncProducer:
    async def produce(self, steps):
        for step in steps:
            await asyncio.sleep(0)
            yield step() if callable(step) else step


@pytest.fixture(params=["task", "method", "async method"])
def producer(request, spawn):
    if request.param == "task":
        return produce
    return spawn(Producer if request.param == "method" else AsyncProducer).produce


def values(stream):
    return [ray.get(ref) for ref in stream]


def test_items_arrive_in_order_and_an_error_is_the_last_of_them(producer):
    assert values(producer.remote(range(200))) == list(range(200))
    assert values(producer.remote([])) == []
    stream = producer.remote(["a", lambda: 1 / 0, "b"])
    assert isinstance(stream, ray.ObjectRefGenerator)
    good, bad = stream
    assert ray.get(good) == "a"
    with pytest.raises(ZeroDivisionError):
        ray.get(bad)
    assert ray.wait([stream.completed()], timeout=30)[0]


def test_back_pressure_holds_a_generator_until_its_items_are_taken(producer, signals):
    limited = producer.options(_generator_backpressure_num_objects=2)
    stream = limited.remote([lambda: signals.send("made")] * 10)
    signals.wait("made", 2)
    assert ray.wait([stream.completed()], timeout=0.2)[0] == []
    assert len(signals.values("made")) == 2
    assert ray.get(next(stream)) == 1
    signals.wait("made", 3)
    assert values(stream) == list(range(2, 11))


def test_an_item_arrives_before_the_generator_ends(signals, eventually):
    stream = produce.remote(["early", lambda: signals.wait("go")])
    assert ray.get(next(stream)) == "early"
    assert not stream.next_ready()
    assert not stream.is_finished()
    signals.send("go", "late")
    eventually(stream.next_ready)
    assert values(stream) == ["late"]
    assert stream.is_finished()
    assert ray.get(stream.completed()) is None
    assert list(stream) == []


def test_wait_takes_generators_beside_refs(signals):
    slow = produce.remote([lambda: signals.wait("go")])
    quick, ref = produce.remote(["a"]), ray.put(1)
    assert ray.wait([slow, quick, ref], num_returns=2) == ([quick, ref], [slow])
    assert ray.get(next(quick)) == "a"
    assert ray.wait([slow, quick], timeout=30) == ([quick], [slow])


def test_async_for_takes_the_items():
    async def main():
        return [await ref async for ref in produce.remote(range(20))]

    assert asyncio.run(main()) == list(range(20))


def test_an_abandoned_await_for_the_next_item_loses_nothing(signals):
    async def main():
        stream = produce.remote([lambda: signals.wait("go"), "second"])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)
        signals.send("go", "first")
        return [await ref async for ref in stream]

    assert asyncio.run(main()) == ["first", "second"]


def test_items_outlive_their_generator_and_can_be_arguments():
    refs = list(produce.remote([lambda: np.ones(100_000)] * 3))
    total = ray.remote(lambda *arrays: sum(array.sum() for array in arrays))
    assert ray.get(total.remote(*refs)) == 300_000


def test_a_task_that_reads_a_generator_lends_it_its_cpus():
    @ray.remote(num_cpus=4)
    def consume():
        return [ray.get(ref) for ref in produce.remote(range(3))]

    assert ray.get(consume.remote(), timeout=30) == [0, 1, 2]


def test_a_fixed_num_returns_gives_that_many_refs():
    assert ray.get(produce.options(num_returns=3).remote("abc")) == ["a", "b", "c"]


def test_a_retried_generator_neither_repeats_nor_skips_an_item(signals):
    def die_once():
        if signals.send("attempt") == 1:
            signals.wait("taken")
            signals.crash()
        return 2

    stream = produce.remote([0, 1, die_once, 3])
    first = ray.get(next(stream))
    signals.send("taken")
    assert [first, *values(stream)] == [0, 1, 2, 3]


def test_a_generator_that_dies_for_good_ends_with_the_error(signals, spawn):
    for source, error in (
        (produce.options(max_retries=0), WorkerCrashedError),
        (spawn(Producer).produce, ActorDiedError),
    ):
        name = error.__name__
        stream = source.remote(["a", lambda name=name: (signals.wait(name), signals.crash())])
        assert ray.get(next(stream)) == "a"
        signals.send(name)
        with pytest.raises(error):
            ray.get(next(stream))
        assert list(stream) == []


def test_cancel_stops_a_generator(signals, free):
    stream = produce.remote(["a", lambda: (signals.send("waiting"), signals.wait("never"))])
    assert ray.get(next(stream)) == "a"
    signals.wait("waiting")
    ray.cancel(stream)
    with pytest.raises(TaskCancelledError):
        values(stream)
    free(CPU=4)


def test_dropping_a_held_back_generator_releases_its_cpu(free):
    stream = produce.options(_generator_backpressure_num_objects=1).remote(range(10))
    assert ray.get(next(stream)) == 0
    del stream
    free(CPU=4)


def test_a_generator_cannot_be_passed_on():
    with pytest.raises(TypeError, match="ObjectRefGenerator"):
        produce.remote(produce.remote([]))
