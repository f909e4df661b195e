"""Handles between nodes, on each engine."""

import gc

import pytest

import sunglint
from sunglint import serve
from sunglint.serve.exceptions import BackPressureError
from sunglint.util import list_named_actors


@pytest.fixture
def served(cluster):
    serve.start(proxy_location="Disabled")
    yield
    serve.shutdown()


@pytest.mark.usefixtures("served")
def test_streams_refs_and_backpressure_work_between_nodes(eventually):
    @sunglint.remote(num_cpus=0)
    class Store:
        def ping(self):
            return "pong"

    @serve.deployment(
        max_ongoing_requests=1,
        max_queued_requests=1,
        ray_actor_options={"label_selector": {"zone": "b"}},
    )
    class Keeper:
        def swap(self, things):
            old, self.things = getattr(self, "things", None), things
            gc.collect()
            return old

        def count(self, stop):
            yield from range(stop)

    handle = serve.run(Keeper.bind(), route_prefix=None)
    stream = handle.options(stream=True).count.remote(sunglint.put(1000))
    assert next(stream) == 0
    store = Store.options(name="store").remote()
    queued = handle.swap.remote(None)
    with pytest.raises(BackPressureError):
        handle.swap.remote(None).result(timeout_s=60)
    assert (list(stream), queued.result()) == ([*range(1, 1000)], None)

    handle.swap.remote([store, sunglint.put("kept")]).result()
    del store
    store, ref = handle.swap.remote(None).result()
    assert sunglint.get([store.ping.remote(), ref]) == ["pong", "kept"]
    del store, ref
    gc.collect()
    eventually(lambda: "store" not in list_named_actors())
    serve.shutdown()
    eventually(lambda: "LOCKER" not in str(list_named_actors(all_namespaces=True)))
