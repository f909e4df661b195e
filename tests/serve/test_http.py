"""HTTP as a client sees it."""

import asyncio
import dataclasses
import datetime
import json
import os
import socket
import urllib.error
import urllib.request
import uuid

import httpx
import numpy as np
import psutil
import pytest
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, JSONResponse, StreamingResponse

import sunglint
from sunglint import serve
from sunglint.serve._replica.http import render

light = serve.deployment(ray_actor_options={"num_cpus": 0})


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "kind", "body"),
    [
        (None, b"text/plain", b""),
        (b"\xff", b"text/plain", b"\xff"),
        ("é", b"text/plain; charset=utf-8", "é".encode()),
        (0, b"application/json", b"0"),
        ({"a": (1, None)}, b"application/json", b'{"a":[1,null]}'),
        (np.eye(2, dtype=int), b"application/json", b"[[1,0],[0,1]]"),
        ({np.int64(3): [np.float32(0.5)]}, b"application/json", b'{"3":[0.5]}'),
        ([Point(1), {2}], b"application/json", b'[{"x":1},[2]]'),
        (datetime.date(2020, 1, 2), b"application/json", b'"2020-01-02"'),
    ],
)
def test_a_value_is_rendered_by_rays_conventions(value, kind, body):
    length = str(len(body)).encode()
    assert render(value) == ([(b"content-type", kind), (b"content-length", length)], body)


def test_a_value_that_json_cannot_hold_is_named():
    with pytest.raises(TypeError, match="holds a complex"):
        render({"a": 1j})


def test_a_handler_gets_a_starlette_request_and_can_pass_it_on(web):
    @light
    async def describe(request):
        return {
            "method": request.method,
            "path": request.url.path,
            "query": dict(request.query_params),
            "header": request.headers["x-mine"],
            "json": await request.json(),
            "client": request.client.host,
        }

    @light
    class Front:
        def __init__(self, describe):
            self.describe = describe

        async def __call__(self, request):
            return await self.describe.remote(request)

    serve.run(Front.bind(describe.bind()), route_prefix="/api")
    sent = ["é" * 500_000]
    reply = web.put("/api/é?q=a+b", json=sent, headers={"X-Mine": "yes"})
    assert reply.json() == {
        "method": "PUT",
        "path": "/api/é",
        "query": {"q": "a b"},
        "header": "yes",
        "json": sent,
        "client": "127.0.0.1",
    }


def test_the_longest_prefix_of_whole_segments_wins(web):
    @light
    class Named:
        def __init__(self, name):
            self.name = name

        def __call__(self):
            return self.name

    routes = {"/a": "short", "/a/b": "long"}
    for prefix, name in routes.items():
        serve.run(Named.bind(name), name=name, route_prefix=prefix)
    serve.run(Named.bind("hidden"), name="hidden", route_prefix=None)
    paths = ["/a", "/a/", "/a/bc", "/a/b", "/a/b/c/d/e"]
    assert [web.get(path).text for path in paths] == ["short"] * 3 + ["long"] * 2
    missing = web.get("/ab")
    assert (missing.status_code, "/-/routes" in missing.text) == (404, True)
    assert (web.get("/-/routes").json(), web.get("/-/healthz").text) == (routes, "success")
    serve.run(Named.bind("root"))
    serve.delete("long")
    assert [web.get(path).text for path in ("/ab", "/a/b")] == ["root", "short"]


def test_an_error_is_a_500_whose_request_id_finds_the_traceback_in_the_log(web, capfd, eventually):
    @light
    def broken(request):
        raise ValueError("a secret")

    serve.run(broken.bind())
    reply, log = web.get("/"), []
    assert (reply.status_code, "secret" in reply.text) == (500, False)
    request_id = reply.headers["x-request-id"]
    assert (uuid.UUID(request_id).version, request_id in reply.text) == (4, True)
    eventually(lambda: log.extend(capfd.readouterr()) or "ValueError: a secret" in "".join(log))
    assert request_id in "".join(log)


def test_a_clients_request_id_is_echoed_and_follows_handle_calls(web):
    @light
    class Front:
        def __init__(self, back):
            self.back = back

        def __call__(self):
            return self.back.remote().request_id

    serve.run(Front.bind(light(lambda: None).bind()))
    reply = web.get("/", headers={"X-Request-ID": "mine"})
    assert (reply.headers.get_list("x-request-id"), reply.text) == (["mine"], "mine")


def test_starlette_responses_keep_their_status_headers_and_background_work(web, gate, tmp_path):
    held, file = gate(), tmp_path / "big"
    file.write_bytes(bytes(range(256)) * 20_000)

    @light
    def respond(request):
        if request.url.path == "/file":
            return FileResponse(file)

        async def afterwards():
            await held.enter.remote()

        return JSONResponse([1], 201, {"x-mine": "yes"}, background=BackgroundTask(afterwards))

    serve.run(respond.bind())
    reply = web.get("/")
    assert (reply.status_code, reply.headers["x-mine"], reply.json()) == (201, "yes", [1])
    sunglint.get(held.until.remote(1))
    held.open.remote()
    assert web.get("/file").content == file.read_bytes()
    assert (web.head("/file").status_code, web.head("/file").content) == (200, b"")


def test_a_stream_arrives_as_it_is_made_and_one_that_breaks_is_not_taken_for_whole(web, gate):
    held = gate()

    @light
    def stream():
        async def parts():
            yield "first"
            await held.enter.remote()
            raise ValueError

        return StreamingResponse(parts())

    serve.run(stream.bind())
    with web.stream("GET", "/") as reply:
        parts = reply.iter_text()
        assert next(parts) == "first"
        held.open.remote()
        with pytest.raises(httpx.RemoteProtocolError):
            next(parts)


def test_clients_that_hang_up_free_their_slot(web, port, gate):
    held = gate()

    @light
    async def handler(request):
        if request.url.path == "/stream":
            return StreamingResponse(iter(lambda: b"x" * 1000, None))
        if request.url.path == "/slow":
            await held.note.remote()
            await asyncio.Event().wait()
        return "free"

    serve.run(handler.options(max_ongoing_requests=1).bind())
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", port)) as half:
            half.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\nhalf")
    with socket.create_connection(("127.0.0.1", port)) as impatient:
        impatient.sendall(b"GET /slow HTTP/1.1\r\nHost: a\r\n\r\n")
        sunglint.get(held.until.remote(1))
    with web.stream("GET", "/stream") as endless:
        assert next(endless.iter_bytes())
    assert web.get("/").text == "free"


def test_a_body_over_the_limit_is_a_413_however_it_is_sent(no_serve_yet, port, client):
    @light
    async def size(request):
        return len(await request.body())

    serve.start(http_options={"port": port, "max_request_body_bytes": 1000})
    serve.run(size.bind())
    assert client.post("/", content=b"x" * 1000).json() == 1000
    for content in (b"x" * 1001, iter([b"x" * 600] * 2)):
        reply = client.post("/", content=content)
        assert (reply.status_code, "limit of 1000 bytes" in reply.text) == (413, True)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        direct.open(f"http://127.0.0.1:{port}", b"x" * 30_000_000)
    assert json.load(direct.open(f"http://127.0.0.1:{port}", b"xx")) == 2


def listeners():
    """The embedded session's listening sockets. A Ray that other tests share may have more."""
    worker = psutil.Process(sunglint.get(sunglint.remote(num_cpus=0)(lambda: os.getpid()).remote()))
    lineage = [worker, *worker.parents()]
    node = lineage[lineage.index(psutil.Process()) - 1]
    found = []
    for process in [node, *node.children(recursive=True)]:
        try:
            found += [(process, c.laddr) for c in process.net_connections() if c.status == "LISTEN"]
        except psutil.NoSuchProcess:
            continue
    return found


def test_the_only_port_is_on_loopback_and_a_killed_ingress_comes_back(web, port, eventually):
    serve.run(light(lambda: "hello").bind())
    [(ingress, address)] = listeners()
    assert address == ("127.0.0.1", port)
    ingress.kill()
    eventually(lambda: any(process != ingress for process, _ in listeners()))
    assert web.get("/").text == "hello"


def test_a_port_in_use_is_named_and_can_be_tried_again(no_serve_yet, port, client):
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(OSError, match=f"127.0.0.1:{port}: the port is in use"),
    ):
        serve.start(http_options={"port": port})
    serve.start(http_options={"port": port})
    assert client.get("/-/healthz").status_code == 200
    with pytest.raises(ValueError, match="already running"):
        serve.start(http_options={"port": port, "keep_alive_timeout_s": 1})


def test_asking_whether_the_client_has_left_keeps_the_body(web):
    @light
    async def echo(request):
        return [await request.is_disconnected(), await request.json()]

    serve.run(echo.bind())
    assert web.post("/", json="hello").json() == [False, "hello"]


def test_a_header_that_http_forbids_is_a_500_and_not_a_dropped_connection(web):
    @light
    async def reply(request):
        return JSONResponse(1, headers=await request.json())

    serve.run(reply.bind())
    headers = [{"a": "b\nc"}, {"a b": "c"}, {"a": "b\tc"}]
    assert [web.post("/", json=each).status_code for each in headers] == [500, 500, 200]
