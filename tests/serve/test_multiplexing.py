"""`serve.multiplexed`'s cache, on a real loop."""

import asyncio
import gc
import random

import pytest

from sunglint import serve
from sunglint.serve._replica import model_cache, scope
from sunglint.serve.exceptions import RayServeException


class Host:
    """A loader that notes each load and each `__del__`. Ids in `gates` wait for their event."""

    def __init__(self, limit):
        self.events, self.gates, self.loading = [], {}, asyncio.Event()
        events = self.events

        class Model:
            def __init__(self, name):
                self.name = name

            def __del__(self):
                events.append(f"-{self.name}")

        @serve.multiplexed(max_num_models_per_replica=limit)
        async def get(model_id):
            events.append(f"+{model_id}")
            if model_id in self.gates:
                self.loading.set()
                await self.gates[model_id].wait()
            if model_id == "bad":
                raise KeyError(model_id)
            if model_id == "quits":
                raise asyncio.CancelledError
            return await get("base") if model_id == "nested" else Model(model_id)

        self.get = get

    def request(self, *model_ids, between=None):
        async def serve_one():
            scope.owner.set(asyncio.current_task())
            for model_id in model_ids:
                name = (await self.get(model_id)).name
                if between:
                    await between()
            return name

        return asyncio.create_task(serve_one())


@pytest.fixture
def run():
    async def and_unload(main):
        try:
            await asyncio.wait_for(main(), 30)
        finally:
            await model_cache.models.unload_all()

    return lambda main: asyncio.run(and_unload(main))


def test_the_least_recently_used_model_is_destroyed_once_and_before_the_next_loads(run):
    async def main():
        host = Host(2)
        for model_id in "abacb":
            assert await host.request(model_id) == model_id
        gc.collect()
        assert host.events == ["+a", "+b", "-b", "+c", "-a", "+b"]

    run(main)


def test_callers_share_a_load_that_outlives_the_first_and_delays_no_hit(run):
    async def main():
        host = Host(3)
        await host.request("a")
        host.gates["slow"] = asyncio.Event()
        first, second, unwanted = map(host.request, ["slow", "slow", "unwanted"])
        await host.loading.wait()
        first.cancel()
        unwanted.cancel()
        assert await host.request("a") == "a"
        host.gates["slow"].set()
        assert [await second, await host.request("b")] == ["slow", "b"]
        assert host.events == ["+a", "+slow", "+b"]

    run(main)


@pytest.mark.parametrize(
    ("model_id", "error"),
    [("bad", KeyError), ("quits", RayServeException), ("nested", RayServeException)],
)
def test_a_failed_load_fails_those_who_waited_and_is_tried_again(run, model_id, error):
    async def main():
        host = Host(3)
        for _ in range(2):
            calls = host.request(model_id), host.request(model_id)
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert list(map(type, results)) == [error, error]
        assert await host.request("a") == "a"
        assert host.events == [f"+{model_id}", f"+{model_id}", "+a"]

    run(main)


@pytest.mark.parametrize(
    ("patience_s", "events"), [(60, ["+a", "done", "-a", "+b"]), (0, ["+a", "+b", "done", "-a"])]
)
def test_a_model_in_use_outlives_its_request(run, monkeypatch, patience_s, events):
    monkeypatch.setattr(model_cache, "PATIENCE_S", patience_s)

    async def main():
        host, using = Host(1), asyncio.Event()

        async def use():
            using.set()
            await asyncio.wait([other], timeout=0.05 if patience_s else None)
            host.events.append("done")

        user = host.request("a", between=use)
        other = host.request("b")
        await asyncio.gather(user, other)
        while len(host.events) < 4:
            await asyncio.sleep(0.001)
        assert host.events == events

    run(main)


def test_requests_that_need_several_models_neither_deadlock_nor_keep_them_all(run, monkeypatch):
    monkeypatch.setattr(model_cache, "PATIENCE_S", 3600)

    async def main():
        host = Host(2)
        assert await host.request(*"abcd") == "d"
        assert host.events == ["+a", "+b", "-a", "+c", "-b", "+d"]
        assert await asyncio.gather(host.request(*"ce"), host.request(*"df")) == ["e", "f"]

    run(main)


@pytest.mark.parametrize("seed", range(10))
def test_under_any_traffic_each_model_is_destroyed_once_and_never_in_use(run, monkeypatch, seed):
    monkeypatch.setattr(model_cache, "PATIENCE_S", 3600)
    chance, made = random.Random(seed), []

    async def pause():
        for _ in range(chance.randrange(8)):
            await asyncio.sleep(0)

    class Model:
        ends = 0

        async def __del__(self):
            self.ends += 1
            await pause()

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(model_id):
        await pause()
        made.append(Model())
        return made[-1]

    async def request():
        scope.owner.set(asyncio.current_task())
        held = [await load(name) for name in chance.sample("abcde", chance.randint(1, 2))]
        await pause()
        return [model.ends for model in held]

    async def main():
        tasks, others = [], len(asyncio.all_tasks())
        for _ in range(100):
            tasks.append(asyncio.create_task(request()))
            await pause()
            if chance.random() < 0.2:
                chance.choice(tasks[-5:]).cancel()
        await asyncio.wait(tasks)
        assert {ends for task in tasks if not task.cancelled() for ends in task.result()} == {0}
        while len(asyncio.all_tasks()) > others:
            await asyncio.sleep(0)
        assert sum(not model.ends for model in made) == 2

    run(main)
    assert {model.ends for model in made} == {1}


def test_misuse_is_refused(run):
    with pytest.raises(TypeError, match="async def"):
        serve.multiplexed(max_num_models_per_replica=2)(lambda model_id: None)
    with pytest.raises(ValueError, match="max_num_models_per_replica"):
        serve.multiplexed(max_num_models_per_replica=0)

    async def main():
        with pytest.raises(ValueError, match="serve_multiplexed_model_id"):
            await Host(1).get(serve.get_multiplexed_model_id())
        with pytest.raises(TypeError, match="string"):
            await Host(1).get(3)

    run(main)
