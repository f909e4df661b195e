"""The whole path on each engine, across nodes."""

import pytest

import sunglint
from sunglint import serve


@pytest.fixture
def served(cluster, port):
    serve.start(http_options={"port": port})
    yield
    serve.shutdown()


@pytest.mark.usefixtures("served")
def test_an_application_spans_nodes_and_survives_the_loss_of_one(cluster, client, eventually):
    @serve.deployment(ray_actor_options={"resources": {"pool": 1}})
    def back():
        return sunglint.get_runtime_context().get_node_id()

    @serve.deployment(ray_actor_options={"label_selector": {"zone": "a"}})
    class Front:
        def __init__(self, back):
            self.back = back

        async def __call__(self, request=None):
            return [sunglint.get_runtime_context().get_node_id(), await self.back.remote()]

    first = cluster.add_node(resources={"pool": 1})
    handle = serve.run(Front.bind(back.bind()))
    assert client.get("/").json() == handle.remote().result() == [cluster.zones["a"], first]
    cluster.remove_node(first)
    second = cluster.add_node(resources={"pool": 1})
    eventually(lambda: second in client.get("/").text, timeout=90)
    assert handle.remote().result() == [cluster.zones["a"], second]
