"""`put`, `get`, `wait`, and refs as values."""

import asyncio
import contextlib
import copy
import gc
import os
import threading

import numpy as np
import pytest

import sunglint as ray
from sunglint.exceptions import GetTimeoutError, ObjectLostError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@pytest.fixture
def pending(signals):
    """A ref that is not ready until "go" is sent."""
    return call.options(num_cpus=0).remote(signals.wait, "go")


@pytest.mark.parametrize("value", [None, 0, "", b"", [], {"a": (1, 2.5)}])
def test_a_value_that_is_put_comes_back(value):
    assert ray.get(ray.put(value)) == value


@pytest.mark.parametrize("size", [1000, 100_000, 5_000_000])
def test_bytes_of_any_size_travel_both_ways(size):
    data = os.urandom(size)
    assert ray.get(ray.put(data)) == data
    assert ray.get(call.remote(lambda value: value[::-1], data)) == data[::-1]


def test_an_exception_is_an_ordinary_value():
    for ref in (ray.put(KeyError("k")), call.remote(lambda: KeyError("k"))):
        assert repr(ray.get(ref)) == "KeyError('k')"


def test_a_stored_value_never_changes():
    items, array = [1], np.zeros(100_000)
    ref = ray.put((items, array))
    items.append(2)
    array[0] = 1
    ray.get(ref)[0].append(3)
    assert ray.get(ref)[0] == [1]
    assert not ray.get(ref)[1].any()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(300_000.0).reshape(600, 500),
        np.arange(300_000).reshape(600, 500).T,
        np.arange(600_000)[::2],
        np.empty((0, 3)),
        np.array([{"a": 1}, None]),
        np.ones(50_000, dtype=[("a", ">i4"), ("b", "U3")]),
        np.arange(50_000).astype("datetime64[s]"),
    ],
    ids=["c", "fortran", "strided", "empty", "objects", "records", "dates"],
)
def test_an_array_of_any_layout_survives_a_round_trip(array):
    np.testing.assert_array_equal(ray.get(call.remote(lambda x: x, array)), array, strict=True)


def test_a_large_array_is_a_read_only_view():
    ref = ray.put(np.ones(500_000))
    assert not ray.get(ref).flags.owndata
    assert not ray.get(ref).flags.writeable
    assert not ray.get(call.remote(lambda array: array.flags.writeable, ref))


def test_an_array_outlives_its_ref():
    array = ray.get(ray.put(np.full(500_000, 7)))
    for _ in range(5):
        ray.get(ray.put(np.zeros(500_000, dtype=int)))
    assert (array == 7).all()


def test_a_ref_inside_a_value_keeps_its_own_value_alive():
    outer = ray.put({"inner": [ray.put(np.full(100_000, 3))]})
    gc.collect()
    assert ray.get(call.remote(lambda box: ray.get(box["inner"][0]).sum(), outer)) == 300_000


def test_an_actor_keeps_a_ref_that_the_driver_has_dropped(spawn):
    @ray.remote
    class Keeper:
        def keep(self, box):
            self.box = box

        def total(self):
            return ray.get(self.box[0]).sum()

    keeper = spawn(Keeper)
    ray.get(keeper.keep.remote([ray.put(np.full(100_000, 2))]))
    gc.collect()
    ray.get(ray.put(np.zeros(100_000, dtype=int)))
    assert ray.get(keeper.total.remote()) == 200_000


def test_a_result_outlives_the_actor_that_made_it(spawn, gone, capabilities):
    @ray.remote
    class Maker:
        def make(self):
            return np.full(100_000, 5), [ray.put(np.full(100_000, 6))], os.getpid()

    maker = spawn(Maker)
    returned, box, pid = maker.make.options(num_returns=3).remote()
    [put], pid = ray.get([box, pid])
    ray.kill(maker)
    gone(pid)
    assert ray.get(returned).sum() == 500_000
    may_be_lost = () if capabilities.objects_outlive_owner else (ObjectLostError,)
    with contextlib.suppress(*may_be_lost):
        assert ray.get(put, timeout=30).sum() == 600_000


def test_a_ref_that_is_not_ready_can_be_passed_inside_a_value(pending, signals):
    def read(box):
        signals.send("reading")
        return ray.get(box[0])

    ref = call.remote(read, [pending])
    signals.wait("reading")
    signals.send("go", "late")
    assert ray.get(ref) == "late"


def test_refs_compare_and_hash_by_what_they_name():
    ref, other = ray.put(1), ray.put(1)
    [same] = ray.get(call.remote(lambda box: box, [ref]))
    assert (same, hash(same), same.hex()) == (ref, hash(ref), ref.hex())
    assert ref != other
    assert ref != ref.hex()
    assert ref.binary().hex() == ref.hex()


def test_a_copy_of_a_ref_outlives_the_original():
    copies = [clone(ray.put("kept")) for clone in (copy.copy, copy.deepcopy)]
    gc.collect()
    assert ray.get(copies) == ["kept", "kept"]


def test_get_keeps_the_order_and_the_repeats_of_a_list():
    a, b = ray.put("a"), call.remote(str, "b")
    assert ray.get([b, a, b]) == ["b", "a", "b"]
    assert ray.get([]) == []


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_get_times_out_and_can_be_tried_again(pending, signals, timeout):
    with pytest.raises(GetTimeoutError):
        ray.get([ray.put(1), pending], timeout=timeout)
    signals.send("go", "late")
    assert ray.get(pending) == "late"


def test_a_timeout_of_zero_gives_what_is_ready(eventually):
    ref = call.remote(int, "4")
    eventually(lambda: ray.wait([ref], timeout=0)[0])
    assert ray.get([ref, ray.put(5)], timeout=0) == [4, 5]


def test_polling_inside_a_task_sees_a_result_arrive():
    def poll():
        ref = call.remote(int, "4")
        while not ray.wait([ref], timeout=0)[0]:
            pass
        return ray.get(ref, timeout=0)

    assert ray.get(call.remote(poll), timeout=30) == 4


def test_get_raises_one_error_without_waiting_for_the_other_refs(pending):
    with pytest.raises(ZeroDivisionError):
        ray.get([pending, call.remote(lambda: 1 / 0)], timeout=30)


def test_wait_gives_no_more_than_was_asked_for_in_the_given_order(pending):
    a, b, c = (ray.put(letter) for letter in "abc")
    assert ray.wait([c, pending, a, b], num_returns=2) == ([c, a], [pending, b])


def test_wait_gives_fewer_after_its_timeout(pending):
    ready = ray.put(1)
    assert ray.wait([pending, ready], num_returns=2, timeout=0.05) == ([ready], [pending])


def test_wait_counts_a_failed_task_as_ready(pending):
    failed = call.remote(lambda: 1 / 0)
    assert ray.wait([pending, failed], fetch_local=False) == ([failed], [pending])


def test_a_wait_loop_takes_each_ref_once():
    refs, seen = [call.remote(int, i) for i in range(300)], []
    while refs:
        [ready], refs = ray.wait(refs)
        seen.append(ray.get(ready))
        if len(seen) == 100:
            refs.append(ray.put(300))
    assert sorted(seen) == list(range(301))


def test_several_threads_can_wait_for_one_ref(pending, signals):
    results = []
    threads = [threading.Thread(target=lambda: results.append(ray.get(pending))) for _ in range(4)]
    for thread in threads:
        thread.start()
    assert ray.get(call.remote(int, "1")) == 1
    signals.send("go", "late")
    for thread in threads:
        thread.join()
    assert results == ["late"] * 4


def test_refs_can_be_awaited():
    async def main():
        with pytest.raises(ZeroDivisionError):
            await call.remote(lambda: 1 / 0)
        return await asyncio.gather(ray.put(1), call.remote(int, "2"))

    assert asyncio.run(main()) == [1, 2]


def test_awaiting_a_task_that_raised_stop_iteration_does_not_hang():
    async def main():
        return await asyncio.wait_for(call.remote(lambda: next(iter(()))), 20)

    with pytest.raises(Exception, match="StopIteration"):
        asyncio.run(main())


def test_an_await_that_is_given_up_leaves_the_task_running(pending, signals):
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(pending, 0.05))
    signals.send("go", "late")
    assert ray.get(pending) == "late"


def test_a_future_resolves_after_its_ref_is_dropped():
    assert call.remote(int, "3").future().result(30) == 3
    assert isinstance(call.remote(int, "x").future().exception(30), ValueError)


def test_misuse_is_refused_at_the_call():
    ref = ray.put(1)
    with pytest.raises(TypeError, match="ref"):
        ray.put(ref)
    with pytest.raises(TypeError, match="lock"):
        ray.put(threading.Lock())
    with pytest.raises(ValueError, match="int"):
        ray.get(1)
    with pytest.raises(TypeError, match="item 1"):
        ray.get([ref, 1])
    with pytest.raises(TypeError, match="list"):
        ray.wait(ref)
    with pytest.raises(ValueError, match="unique"):
        ray.wait([ref, ref])
    with pytest.raises(ValueError, match="num_returns"):
        ray.wait([ref], num_returns=2)
    with pytest.raises(ValueError, match="timeout"):
        ray.wait([ref], timeout=-1)
