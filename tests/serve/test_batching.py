"""`serve.batch`: its decisions on a fake clock, and its calls on a real loop."""

import asyncio
import gc
import pickle
import random
import weakref

import numpy as np
import pytest

from sunglint import serve
from sunglint.core import pickling
from sunglint.serve._replica import batch_queue
from sunglint.serve._replica.batch_plan import BatchPlan, Limits
from sunglint.serve._routing.request_context import RequestContext, current_request
from sunglint.serve.exceptions import RayServeException

NEVER = 3600


def run(work):
    return asyncio.run(asyncio.wait_for(work, 30))


async def outcomes(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [type(each) if isinstance(each, BaseException) else each for each in results]


async def listed(stream):
    return [item async for item in stream]


def started(step):
    return [batch.calls for batch in step.start]


def test_a_batch_runs_when_it_is_full_or_its_first_call_has_waited():
    plan, limits = BatchPlan(), Limits(3, 10, 2)
    plan.add("a", (), 100)
    plan.add("b", (), 105)
    step = plan.step(limits, 109)
    assert (started(step), step.wake_at) == ([], 110)
    assert started(plan.step(limits, 110)) == [["a", "b"]]
    for call in "cdefghi":
        plan.add(call, (), 111)
    step = plan.step(limits, 111)
    assert (started(step), step.wake_at) == ([["c", "d", "e"]], None)
    plan.finish()
    plan.finish()
    step = plan.step(limits, 112)
    assert (started(step), step.wake_at) == ([["f", "g", "h"]], 121)


def test_a_withdrawn_call_gives_up_its_place_and_its_clock():
    plan, limits = BatchPlan(), Limits(3, 10, 1)
    plan.add("a", (), 0)
    plan.add("b", (), 5)
    plan.step(limits, 5)
    assert plan.withdraw("a", ())
    assert plan.step(limits, 10).wake_at == 15
    assert started(plan.step(limits, 15)) == [["b"]]
    assert not plan.withdraw("b", ())


@pytest.mark.parametrize("seed", range(20))
def test_every_call_has_one_fate_and_batches_keep_order_and_limits(seed):
    chance, sizes, shapes = random.Random(seed), {}, {}
    plan = BatchPlan(lambda calls: sum(sizes[call] for call in calls))
    limits, fates, last = Limits(8, 3, 2), [], {0: -1, 1: -1}
    for now in range(600):
        if now < 200:
            sizes[now], shapes[now] = chance.choice([0, 1, 2, 5, 9, None]), chance.randrange(2)
            plan.add(now, shapes[now], now)
            if plan.withdraw(call := chance.randint(max(0, now - 30), now), shapes[call]):
                fates.append(call)
            if chance.random() < 0.1:
                limits = limits._replace(max_batch_size=chance.randint(4, 10))
        if plan.running and chance.random() < 0.5:
            plan.finish()
        step = plan.step(limits, now)
        for call, _ in step.fail:
            assert sizes[call] is None or sizes[call] > limits.max_batch_size
            fates.append(call)
        for batch in step.start:
            [shape] = {shapes[call] for call in batch.calls}
            assert batch.size == sum(map(sizes.get, batch.calls)) <= limits.max_batch_size
            assert [last[shape], *batch.calls] == sorted([last[shape], *batch.calls])
            last[shape] = batch.calls[-1]
            fates += batch.calls
        assert plan.running <= 2
        assert plan.running == 2 or not plan.waiting or now < step.wake_at <= now + 3
    assert sorted(fates) == list(range(200))


def test_every_argument_becomes_a_list_however_it_was_passed():
    @serve.batch(batch_wait_timeout_s=0)
    async def show(x, y=None, *, z=None):
        return [(x, y, z)] * len(x)

    calls = show(1, 2, z=3), show(7), show(z=6, y=5, x=4), show(8), show(w=0)
    full, short = ([1, 4], [2, 5], [3, 6]), ([7, 8], None, None)
    assert run(outcomes(*calls)) == [full, short, full, short, TypeError]


def test_instances_and_models_have_queues_of_their_own_which_go_when_idle():
    class Model:
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=NEVER)
        async def call(this, items):
            return [(id(this), serve.get_multiplexed_model_id(), items)] * len(items)

    async def ask(model, model_id, item):
        current_request.set(RequestContext(multiplexed_model_id=model_id))
        return await model.call(item)

    a, b = Model(), Model()
    calls = [ask(*who, n) for n, who in enumerate([(a, "m"), (b, "m"), (a, "n")] * 2)]
    expected = [(id(a), "m", [0, 3]), (id(b), "m", [1, 4]), (id(a), "n", [2, 5])]
    assert run(outcomes(*calls)) == expected * 2
    gone = weakref.ref(a)
    del a, calls
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: [1], RayServeException),
        (lambda: None, RayServeException),
        (lambda: asyncio.current_task().cancel(), RayServeException),
    ],
)
def test_a_handlers_fault_fails_its_batch_alone(fault, error):
    @serve.batch(max_batch_size=2, batch_wait_timeout_s=NEVER)
    async def double(items):
        result = fault() if 0 in items else np.array(items) * 2
        await asyncio.sleep(0)
        return result

    assert run(outcomes(*map(double, range(4)))) == [error, error, 4, 6]


def test_an_item_that_cannot_be_sized_or_is_too_large_fails_alone():
    @serve.batch(max_batch_size=5, batch_size_fn=lambda texts: np.sum([len(t) for t in texts]))
    async def together(texts):
        return ["+".join(texts)] * len(texts)

    results = run(outcomes(*map(together, ["ab", 7, "toolong", "cd", "efg", "hi"])))
    assert results == ["ab+cd", TypeError, RuntimeError, "ab+cd", "efg+hi", "efg+hi"]


def test_batches_overlap_up_to_their_limit_and_skip_cancelled_calls():
    async def main():
        entered, opened = asyncio.Queue(), asyncio.Event()

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=0, max_concurrent_batches=2)
        async def held(items):
            entered.put_nowait(items)
            await opened.wait()
            return items

        tasks = [asyncio.create_task(held(n)) for n in range(7)]
        assert [await entered.get(), await entered.get()] == [[0, 1], [2, 3]]
        tasks[0].cancel()
        tasks[4].cancel()
        await asyncio.wait([tasks[0], tasks[4]])
        assert entered.empty()
        opened.set()
        gone = asyncio.CancelledError
        assert await outcomes(*tasks) == [gone, 1, 2, 3, gone, 5, 6]
        assert await entered.get() == [5, 6]

    run(main())


def test_new_limits_reach_calls_that_already_wait():
    @serve.batch(batch_wait_timeout_s=NEVER)
    async def sizes(items):
        return [len(items)] * len(items)

    async def main():
        tasks = [asyncio.create_task(sizes(n)) for n in range(3)]
        await asyncio.to_thread(sizes.set_max_batch_size, 2)
        assert await outcomes(*tasks[:2]) == [2, 2]
        await asyncio.to_thread(sizes.set_batch_wait_timeout_s, 0)
        assert await tasks[2] == 1

    run(main())


def test_a_class_pickles_with_its_limits_while_a_call_waits():
    class Model:
        @serve.batch(batch_wait_timeout_s=NEVER)
        async def call(self, items):
            return [items] * len(items)

    async def main():
        Model.call.set_max_batch_size(2)
        waiting = asyncio.create_task(Model().call("stays"))
        await asyncio.sleep(0)
        copy = pickle.loads(pickling.dumps(Model.call))
        assert await outcomes(copy(None, 1), copy(None, 2)) == [[1, 2]] * 2
        copy.set_max_batch_size(1)
        assert await copy(None, 3) == [3]
        waiting.cancel()

    run(main())


def test_each_stream_of_a_batch_ends_by_itself_and_an_error_follows_its_items():
    @serve.batch
    async def count(ends):
        for n in range(3):
            yield [np.array([n, n]) if n < end else StopIteration for end in ends]
        raise KeyError

    async def read(end):
        seen = []
        try:
            async for item in count(end):
                seen.append(int(item[0]))
        except KeyError:
            seen.append("error")
        return seen

    assert run(outcomes(read(0), read(2), read(9))) == [[], [0, 1], [0, 1, 2, "error"]]


def test_a_stalled_reader_holds_its_generator_back_and_is_dropped_if_others_wait(monkeypatch):
    monkeypatch.setattr(batch_queue, "MOST_UNREAD", 4)
    monkeypatch.setattr(batch_queue, "PATIENCE_S", 0.01)
    closed = []

    @serve.batch
    async def endless(items):
        try:
            for n in range(10**9 if "stalls" in items else 20):
                yield [n if item == "stalls" or n < 20 else StopIteration for item in items]
        finally:
            closed.append(items)

    async def main():
        stalled = endless("stalls")
        assert await outcomes(anext(stalled), listed(endless("reads"))) == [0, list(range(20))]
        assert [await anext(stalled) for _ in range(4)] == [1, 2, 3, 4]
        with pytest.raises(RayServeException, match="held up other calls"):
            await anext(stalled)
        assert await listed(endless("reads")) == list(range(20))
        assert closed == [["stalls", "reads"], ["reads"]]

    run(main())


def test_a_batch_that_cannot_fill_is_named_with_what_to_change():
    class Base:
        @serve.batch(max_batch_size=4, max_concurrent_batches=2)
        async def embed(self, items): ...

        @serve.batch(max_batch_size=4096, batch_size_fn=sum)
        async def by_tokens(self, items): ...

    class Model(Base): ...

    assert serve.batching._shortfalls("Model", Model, 8) == []
    assert serve.batching._shortfalls("Model", Model, 5) == [
        "embed() has max_batch_size=4 and max_concurrent_batches=2, but deployment 'Model' has "
        "max_ongoing_requests=5, so its batches cannot fill. Raise max_ongoing_requests to 8, "
        "or lower max_batch_size to 2."
    ]


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda: serve.batch(lambda items: items), TypeError, "async def"),
        (lambda: serve.batch(max_batch_size=2)(lambda items: items), TypeError, "async def"),
        (lambda: serve.batch(8), TypeError, "by name"),
        (lambda: serve.batch(max_batch_size=0), ValueError, "max_batch_size"),
        (lambda: serve.batch(max_batch_size=1.5), TypeError, "max_batch_size"),
        (lambda: serve.batch(batch_wait_timeout_s=float("nan")), ValueError, "timeout_s"),
        (lambda: serve.batch(batch_size_fn=3), TypeError, "batch_size_fn"),
    ],
)
def test_a_bad_option_is_refused_by_name(use, error, text):
    with pytest.raises(error, match=text):
        use()
