"""Streams through handles, cancellation of whole requests, and refs within values."""

import asyncio
import gc
import itertools

import pytest

import sunglint
from sunglint import serve
from sunglint.exceptions import RayTaskError
from sunglint.serve._routing import wire
from sunglint.serve.exceptions import RequestCancelledError
from sunglint.util import list_named_actors

light = serve.deployment(ray_actor_options={"num_cpus": 0})
pytestmark = pytest.mark.usefixtures("no_serve_yet")


@pytest.fixture
def source():
    @light
    class Source:
        made = 0
        open = 0

        def in_thread(self, count, error=None):
            yield from range(count)
            if error:
                raise error

        async def on_loop(self, count, error=None):
            for item in self.in_thread(count, error):
                yield item

        def endless_in_thread(self, size=1):
            self.made, self.open = 0, self.open + 1
            try:
                while True:
                    self.made += 1
                    yield bytes(size)
            finally:
                self.open -= 1

        async def endless_on_loop(self, size=1):
            for item in self.endless_in_thread(size):
                yield item

        async def get(self, name):
            return getattr(self, name)

    def start(limit=5):
        return serve.run(Source.options(max_ongoing_requests=limit).bind(), route_prefix=None)

    return start


def test_a_stream_gives_its_items_in_order_and_then_its_error(source):
    async def collect(stream):
        return [item async for item in stream]

    plain = source()
    streaming = plain.options(stream=True)
    for method in (streaming.in_thread, streaming.on_loop):
        assert list(method.remote(500)) == asyncio.run(collect(method.remote(500))) == [*range(500)]
        assert list(method.remote(plain.get.remote("made"))) == []
        broken = method.remote(3, KeyError("gone"))
        assert [next(broken) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(KeyError, match="gone"):
            next(broken)
    with pytest.raises(RayTaskError, match="StopAsyncIteration"):
        asyncio.run(collect(streaming.in_thread.remote(1, StopAsyncIteration())))
    with pytest.raises(TypeError, match="call it without stream=True"):
        next(streaming.get.remote("made"))
    with pytest.raises(TypeError, match=r"handle\.options\(stream=True\)"):
        plain.on_loop.remote(1).result()
    with pytest.raises(TypeError, match="Iterate"):
        streaming.on_loop.remote(1).result()
    with pytest.raises(TypeError, match="passed to a handle"):
        plain.get.remote(streaming.on_loop.remote(1))


def test_a_stream_that_is_cancelled_or_dropped_is_closed_and_frees_its_slot(source):
    plain = source(limit=1)
    for name in ("endless_in_thread", "endless_on_loop"):
        method = plain.options(stream=True, method_name=name)
        cancelled, dropped = method.remote(), method.remote()
        next(cancelled)
        cancelled.cancel()
        assert cancelled.cancelled()
        with pytest.raises(RequestCancelledError):
            next(cancelled)
        next(dropped)
        del dropped
        assert plain.get.remote("open").result(timeout_s=30) == 0


def test_a_slow_reader_holds_its_producer_back_by_count_and_by_bytes(source, eventually):
    plain, thread_ahead = source(), 10
    for name, (size, window) in itertools.product(
        ("endless_in_thread", "endless_on_loop"),
        [(1, wire.WINDOW_PARTS), (wire.WINDOW_BYTES // 4, 4)],
    ):
        stream = plain.options(stream=True, method_name=name).remote(size)
        for taken in (window, 2 * window):
            assert len(list(itertools.islice(stream, window))) == window
            most = taken + window
            eventually(lambda most=most: plain.get.remote("made").result() >= most)
            made = max(plain.get.remote("made").result() for _ in range(30))
            assert made <= most + (thread_ahead if "thread" in name else 0)
        stream.cancel()
        eventually(lambda: plain.get.remote("open").result() == 0)


def test_cancelling_a_request_cancels_the_calls_that_it_started(gate):
    held = gate()

    @light
    async def back(name):
        try:
            await held.enter.remote(name)
        except asyncio.CancelledError:
            held.note.remote(f"{name} cancelled")
            raise

    @light
    class Front:
        def __init__(self, back):
            self.back = back

        def __call__(self):
            self.back.remote("forgotten")
            return self.back.remote("blocking").result()

    response = serve.run(Front.bind(back.bind()), route_prefix=None).remote()
    sunglint.get(held.until.remote(2))
    response.cancel()
    entered = sunglint.get(held.until.remote(4), timeout=30)
    assert sorted(entered[2:]) == ["blocking cancelled", "forgotten cancelled"]


def test_options_add_up_travel_with_a_handle_and_are_checked():
    @light
    class Model:
        def which(self, **others):
            return serve.get_multiplexed_model_id(), others

    handle = serve.run(Model.bind(), route_prefix=None)
    chosen = handle.options(multiplexed_model_id="m").options(session_id="s").which
    assert sunglint.get(sunglint.put(chosen)).remote(a=1).result() == ("m", {"a": 1})
    assert sunglint.get(handle.which.remote()._to_object_ref_sync()) == ("", {})
    for options, error, message in [
        ({"stream": "yes"}, TypeError, "stream"),
        ({"multiplexed_model_id": 3}, TypeError, "multiplexed_model_id must be a string"),
        ({"session_id": "\ud800"}, ValueError, "session_id must be valid Unicode"),
        ({"strem": True}, TypeError, "Did you mean 'stream'"),
    ]:
        with pytest.raises(error, match=message):
            handle.options(**options)


def test_refs_and_actors_within_values_live_as_long_as_they_are_held_and_no_longer(eventually):
    @sunglint.remote(num_cpus=0)
    class Store:
        def ping(self):
            return "pong"

    @light
    class Keeper:
        def keep(self, things):
            self.things = things

        def give(self):
            things, self.things = self.things, None
            return things

        def make(self):
            yield [sunglint.put("made")]

    def stores():
        gc.collect()
        return [name for name in list_named_actors() if name.startswith("store")]

    handle = serve.run(Keeper.options(max_ongoing_requests=1).bind(), route_prefix=None)
    handle.keep.remote([sunglint.put("in order")])
    assert sunglint.get(handle.give.remote().result()) == ["in order"]
    store = Store.options(name="store").remote()
    handle.keep.remote({"ref": sunglint.put([store]), "ping": store.ping}).result()
    del store
    handle.keep.remote(handle.give.remote()).result()
    things = handle.give.remote().result()
    [store] = sunglint.get(things["ref"])
    assert sunglint.get([store.ping.remote(), things["ping"].remote()]) == ["pong"] * 2
    assert [sunglint.get(ref) for [ref] in handle.options(stream=True).make.remote()] == ["made"]
    handle.keep.remote([store]).cancel()
    handle.keep.remote([store]).result()
    handle.give.remote()
    del store, things
    eventually(lambda: handle.keep.remote(None).result() or not stores())
    serve.shutdown()
    eventually(lambda: not list_named_actors(all_namespaces=True))
