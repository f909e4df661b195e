"""`serve.ingress`: FastAPI and other ASGI applications behind a deployment."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import sys
import threading
from typing import Annotated

import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel

import sunglint
from sunglint import serve
from sunglint.serve.exceptions import BackPressureError

light = serve.deployment(ray_actor_options={"num_cpus": 0})


class Item(BaseModel):
    name: str


def user(x_user: Annotated[str, Header()]):
    return x_user


def admin(request: Request):
    if "admin" not in request.query_params:
        raise HTTPException(403)


def shop():
    app, router = FastAPI(), APIRouter(prefix="/items")
    app.state.motto = "cheap"

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    @app.get("/plain")
    def plain(request: Request):
        return [request.app.state.motto, str(request.url_for("plain").path)]

    class Base:
        @app.get("/inherited")
        def inherited(self):
            return self.title

    class Shop(Base):
        def __init__(self, title):
            self.title = title

        @router.post("/{number}", status_code=201)
        async def add(self, number: int, item: Item, who: Annotated[str, Depends(user)]) -> Item:
            return Item(name=f"{self.title} {number} {item.name} {who}")

        @app.get("/twin")
        def twin(self):
            return "get"

        @app.put("/twin")
        def twin(self):  # noqa: F811
            return "put"

        @app.get("/static")
        @staticmethod
        def static(word: str):
            return word

        @app.get("/fail")
        def fail(self, full: bool = False):
            raise BackPressureError(1, 1, 429, 1.5) if full else ValueError("a secret")

    app.include_router(router, prefix="/v1", dependencies=[Depends(admin)])
    return light(serve.ingress(app)(Shop))


def test_a_fastapi_class_serves_its_routes_and_docs_under_a_prefix(no_serve_yet, port, client):
    serve.start(http_options={"port": port, "root_path": "/outer"})
    handle = serve.run(shop().bind("Corner"), route_prefix="/shop")
    order = {"json": {"name": "tea"}, "headers": {"x-user": "ann"}}
    added = client.post("/shop/v1/items/3?admin", **order)
    assert added.json() == {"name": "Corner 3 tea ann"}
    assert (added.status_code, added.headers["x-stamp"]) == (201, "yes")
    assert client.post("/shop/v1/items/3", **order).status_code == 403
    assert client.post("/shop/v1/items/three?admin", **order).status_code == 422
    paths = ("plain", "inherited", "twin", "static?word=w")
    assert [client.get(f"/shop/{path}").json() for path in paths] == [
        ["cheap", "/outer/shop/plain"],
        *("Corner", "get", "w"),
    ]
    assert client.put("/shop/twin").json() == "put"
    assert handle.inherited.remote().result() == "Corner"

    assert "/outer/shop/openapi.json" in client.get("/shop/docs").text
    schema = client.get("/shop/openapi.json").json()
    parameters = schema["paths"]["/v1/items/{number}"]["post"]["parameters"]
    assert [each["name"] for each in parameters] == ["number", "x-user"]
    assert schema["servers"] == [{"url": "/outer/shop"}]

    failed = client.get("/shop/fail")
    assert (failed.status_code, "secret" in failed.text) == (500, False)
    assert failed.headers["x-request-id"] in failed.text
    full = client.get("/shop/fail?full=1")
    assert (full.status_code, full.headers["retry-after"]) == (429, "2")


def test_classes_that_share_an_app_each_get_their_own_routes(web):
    app = FastAPI()

    def define(word):
        @serve.ingress(app)
        class Same:
            @app.get("/")
            def root(self):
                return word

            @app.get(f"/{word}")
            def own(self):
                return word

        return light(Same)

    for word, deployment in {word: define(word) for word in "ab"}.items():
        serve.run(deployment.bind(), name=word, route_prefix=f"/{word}")
    assert [web.get(path).json() for path in ("/a/", "/b/", "/b/b")] == ["a", "b", "b"]
    assert [web.get(path).status_code for path in ("/a/b", "/b/a")] == [404, 404]


def test_a_lifespan_gives_state_and_ends_before_the_destructor(web, gate):
    log = gate()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"model": "loaded"}
        await log.note.remote("shutdown")

    def build():
        app = FastAPI(lifespan=lifespan)
        app.state.lock = threading.Lock()

        @app.post("/")
        async def root(request: Request, later: BackgroundTasks):
            async def afterwards():
                await log.enter.remote("background")

            later.add_task(afterwards)
            return [request.state.model, await request.is_disconnected(), await request.json()]

        @app.get("/events")
        def events():
            async def late():
                await log.enter.remote("stream")
                yield "data: 1\n\n"

            return StreamingResponse(late(), media_type="text/event-stream")

        return app

    @light
    @serve.ingress(build)
    class Holder:
        async def __del__(self):
            await log.note.remote("destructor")

    serve.run(Holder.bind())
    assert web.post("/", json=1).json() == ["loaded", False, 1]
    sunglint.get(log.until.remote(1))
    with web.stream("GET", "/events") as events:  # The head comes before any event does.
        sunglint.get(log.until.remote(2))
        log.open.remote()
        assert events.read() == b"data: 1\n\n"
    serve.delete("default")
    assert sunglint.get(log.until.remote(4)) == ["background", "stream", "shutdown", "destructor"]


def test_a_failed_startup_fails_the_deploy_and_an_app_without_a_lifespan_does_not(web):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        raise LookupError("no weights")
        yield

    async def bare(scope, receive, send):
        assert scope["type"] == "http"
        if scope["path"] != "/silent":
            headers = [(b"Content-Length", scope["query_string"])]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": b"bare"})

    serve.run(light(serve.ingress(bare)()).bind())
    failing = light(serve.ingress(FastAPI(lifespan=lifespan))())
    with pytest.raises(RuntimeError, match="LookupError: no weights"):
        serve.run(failing.options(max_constructor_retry_count=1).bind())
    assert web.get("/?4").text == "bare"
    assert [web.get(path).status_code for path in ("/silent", "/?3", "/?5")] == [500] * 3


def test_an_app_that_cannot_be_pickled_is_imported_or_explained(web, tmp_path, monkeypatch):
    (tmp_path / "locked_app.py").write_text(
        "import threading, fastapi\n"
        "from sunglint import serve\n"
        "app = fastapi.FastAPI()\n"
        "app.state.lock = threading.Lock()\n"
        "@serve.deployment(ray_actor_options={'num_cpus': 0})\n"
        "@serve.ingress(app)\n"
        "class Locked:\n"
        "    word = 'imported'\n"
        "    @app.get('/')\n"
        "    def root(self):\n"
        "        return self.word\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("locked_app")
    try:
        serve.run(module.Locked.bind())
    finally:
        del sys.modules["locked_app"]
    assert web.get("/").json() == "imported"
    with pytest.raises(TypeError, match="a function that builds it"):
        serve.run(light(serve.ingress(module.app)()).bind())


def test_a_timed_out_sync_route_keeps_its_slot_until_its_thread_ends(web, gate):
    held, app = gate(), FastAPI()

    @serve.ingress(app)
    class Slow:
        @app.get("/sync")
        def blocking(self):
            sunglint.get(held.enter.remote("sync"))

        @app.get("/async")
        async def waiting(self):
            try:
                await asyncio.Event().wait()
            finally:
                await held.note.remote("cancelled")

        @app.get("/")
        async def quick(self):
            return "free"

    serve.run(light(Slow).options(max_ongoing_requests=1).bind())
    assert web.get("/").json() == "free"
    hurry = {"x-request-timeout-seconds": "0.2"}
    assert web.get("/sync", headers=hurry).status_code == 408
    assert web.get("/", headers=hurry).status_code == 408
    held.open.remote()
    assert web.get("/").json() == "free"
    assert web.get("/async", headers=hurry).status_code == 408
    assert web.get("/").json() == "free"


def test_ingress_refuses_what_it_cannot_serve():
    class Callable:
        def __call__(self):
            pass

    with pytest.raises(ValueError, match="Callable has a __call__ method"):
        serve.ingress(FastAPI())(Callable)
    with pytest.raises(ValueError, match="goes on a class"):
        serve.ingress(FastAPI())(lambda: None)
    with pytest.raises(ValueError, match="__serve_build_asgi_app__"):
        serve.ingress()(Item)
    with pytest.raises(TypeError, match=r"as in @serve\.ingress\(app\)"):
        serve.ingress(Callable)


def test_a_class_may_build_its_own_app_after_its_constructor(web):
    @serve.ingress()
    class Late:
        def __serve_build_asgi_app__(self):
            return PlainTextResponse(self.word)

    class Child(Late):
        def __init__(self):
            self.word = "late"

    serve.run(light(Child).bind())
    assert web.get("/").text == "late"
