"""The whole path on each engine, across nodes."""

import pytest
from fastapi import APIRouter, FastAPI, Request, WebSocket
from websockets.sync.client import connect

import sunglint
from sunglint import serve
from sunglint.util.state import list_events
from tests.serve.watching import controller, traffic, wards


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

    serve.shutdown()
    events = list_events(filters=[("kind", "=", "serve.replica")], limit=None)
    last_states = {event.fields["replica"]: event.fields["state"] for event in events}
    assert set(last_states.values()) == {"STOPPED"}


@pytest.mark.usefixtures("served")
def test_replicas_keep_apart_move_off_a_draining_node_and_outlive_the_controller(
    cluster, client, eventually
):
    @serve.deployment(num_replicas=2, max_replicas_per_node=1)
    def where():
        rank = serve.get_replica_context().rank
        return f"{sunglint.get_runtime_context().get_node_id()} {rank.local_rank}"

    def states():
        return serve.status().applications["default"].deployments["where"].replica_states

    handle = serve.run(where.bind())
    first = {f"{node_id} 0" for node_id in cluster.zones.values()}
    with traffic(lambda: client.get("/").text, lambda: handle.remote().result()) as replies:
        eventually(lambda: set(replies) == first)
        before = wards()
        sunglint.kill(controller(), no_restart=False)
        assert (states(), wards()) == ({"RUNNING": 2}, before)
        cluster.drain_node(cluster.zones["b"], deadline_s=600)
        eventually(lambda: states() == {"RUNNING": 1, "PENDING_MIGRATION": 1, "STARTING": 1})
        spare = cluster.add_node()
        eventually(lambda: states() == {"RUNNING": 2} and f"{spare} 0" in replies, timeout=90)
    assert set(replies) == first | {f"{spare} 0"}
    assert list(serve.status().proxies.values()) == ["HEALTHY"]
    serve.shutdown()
    eventually(lambda: wards() == [])


@pytest.mark.usefixtures("served")
def test_a_fastapi_class_answers_http_and_websockets_on_another_node(cluster, client, port):
    app, router = FastAPI(), APIRouter()

    @serve.deployment(ray_actor_options={"label_selector": {"zone": "b"}})
    @serve.ingress(app)
    class Far:
        @router.post("/size")
        async def size(self, request: Request):
            return len(await request.body())

        @app.websocket("/echo")
        async def echo(self, socket: WebSocket):
            await socket.accept()
            await socket.send_text(await socket.receive_text())

        app.include_router(router)

    serve.run(Far.bind())
    assert client.post("/size", content=bytes(2**20)).json() == 2**20
    with connect(f"ws://127.0.0.1:{port}/echo", proxy=None) as echo:
        echo.send("hello")
        assert echo.recv() == "hello"
