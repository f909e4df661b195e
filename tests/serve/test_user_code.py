"""How a replica builds, calls and ends the user's code."""

import asyncio
import contextlib
import gc
import itertools
import pickle
import threading

import pytest
from msgspec.structs import replace

from sunglint.core import pickling
from sunglint.serve._definition.specs import DeploymentSpec
from sunglint.serve._replica.user_code import UserCode
from sunglint.serve._routing.request_context import RequestContext, current_request
from sunglint.serve.context import ReplicaRank


def spec_of(target, **options):
    return DeploymentSpec("D", pickling.dumps((target, (), {})), **options)


def run(main):
    asyncio.run(asyncio.wait_for(main(), 30))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_hooks_run_in_order_and_the_destructor_once(is_async):
    class Sync:
        def __init__(self):
            self.events = ["init"]

        @contextlib.asynccontextmanager
        async def _serve_lifespan(self):
            self.events.append("up")
            yield
            self.events.append("down")

        def reconfigure(self, config, rank):
            self.events.append((config, rank.rank))

        def __del__(self):
            self.events.append("del")

    class Async(Sync):
        async def __init__(self):
            super().__init__()

        async def reconfigure(self, config, rank):
            super().reconfigure(config, rank)

        async def __del__(self):
            super().__del__()

    async def main():
        spec = spec_of(Async if is_async else Sync, user_config=pickle.dumps("a"))
        code = UserCode(spec)
        await code.build()
        await code.update(spec, world_size=3)
        await code.update(spec, ReplicaRank(2, 0, 2))
        await code.update(replace(spec, user_config=pickle.dumps("b")))
        await code.end()
        await code.end()
        events = code.instance.events
        del code
        gc.collect()
        assert events == ["init", "up", ("a", 0), ("a", 2), ("b", 2), "down", "del"]

    run(main)


@pytest.mark.parametrize(("encode", "most_made"), [(None, 3), (list, 10)])
def test_a_sync_generator_keeps_to_one_thread_and_to_its_readers_pace(encode, most_made):
    made, threads = [], set()

    def grow():
        try:
            for _ in itertools.count():
                threads.add(threading.get_ident())
                made.append(current_request.get().request_id)
                yield made
        finally:
            threads.add(threading.get_ident())
            made.append("closed")

    async def main():
        current_request.set(RequestContext("id"))
        async with contextlib.aclosing(UserCode(spec_of(dict)).iterate(grow(), encode)) as items:
            assert [list(await anext(items)) for _ in range(3)] == [["id"] * n for n in (1, 2, 3)]
        assert made[-1] == "closed"
        assert len(made[:-1]) <= most_made
        assert len(threads - {threading.get_ident()}) == len(threads) == 1

    run(main)


def test_a_sync_generators_items_all_arrive_before_its_error():
    def failing():
        yield from range(2000)
        raise KeyError

    async def main():
        items = UserCode(spec_of(dict)).iterate(failing(), str)
        assert [await anext(items) for _ in range(2000)] == list(map(str, range(2000)))
        with pytest.raises(KeyError):
            await anext(items)

    run(main)


def test_a_sync_call_outlasts_any_number_of_cancellations():
    class Model:
        def __init__(self):
            self.entered, self.opened = threading.Event(), threading.Event()

        def __call__(self):
            self.entered.set()
            self.opened.wait(30)

    async def main():
        code = UserCode(spec_of(Model))
        await code.build()
        call = asyncio.create_task(code.call(code.method("__call__"), (), {}))
        await asyncio.to_thread(code.instance.entered.wait)
        for _ in range(10):
            assert call.cancel()
            await asyncio.sleep(0)
        code.instance.opened.set()
        await asyncio.wait([call])
        assert call.cancelled()

    run(main)
