"""WebSockets, from a real client to a FastAPI route and back."""

import asyncio
import contextlib
import os
import select
import socket

import pytest
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import sunglint
from sunglint import serve

LIMIT = 2**20


@pytest.fixture
def chat(no_serve_yet, port, gate):
    """`chat(path)` connects. `chat.log` is a gate that hears how each echo ended."""
    app, log = FastAPI(), gate()

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    @serve.ingress(app)
    class Chat:
        sent = 0

        @app.websocket("/echo")
        async def echo(self, client: WebSocket):
            await client.accept(subprotocol=(client.scope["subprotocols"] or [None])[-1])
            while (event := await client.receive())["type"] == "websocket.receive":
                if event.get("text") == "close":
                    await client.close(4001, "as asked")
                    return
                if event.get("text") == "raise":
                    raise ValueError
                if event.get("text") == "die":
                    os._exit(1)
                await client.send({**event, "type": "websocket.send"})
            await log.note.remote(event["code"])

        @app.websocket("/deny")
        async def deny(self, client: WebSocket):
            await client.send_denial_response(PlainTextResponse("who?", 401))

        @app.websocket("/broken")
        async def broken(self, client: WebSocket):
            raise ValueError

        @app.websocket("/flood")
        async def flood(self, client: WebSocket):
            await client.accept()
            try:
                while True:
                    await client.send_bytes(bytes(LIMIT))
                    self.sent += 1
            except WebSocketDisconnect:
                await log.note.remote("flood")

        @app.websocket("/hesitant")
        async def hesitant(self, client: WebSocket):
            await log.enter.remote("hesitant")

        @app.websocket("/deaf")
        async def deaf(self, client: WebSocket):
            await client.accept()
            await asyncio.Event().wait()

        async def count(self):
            return self.sent

    def chat(path, **options):
        return connect(f"ws://127.0.0.1:{port}{path}", proxy=None, max_size=None, **options)

    serve.start(http_options={"port": port, "max_request_body_bytes": LIMIT})
    chat.handle = serve.run(Chat.options(graceful_shutdown_timeout_s=0.5).bind())
    chat.log = log
    return chat


def close_after(connection, message):
    with pytest.raises(ConnectionClosed) as closed:  # noqa: PT012
        connection.send(message)
        connection.recv()
    return closed.value.rcvd.code, closed.value.rcvd.reason


def test_messages_subprotocols_denials_and_close_codes_pass_both_ways(chat):
    with chat("/echo", subprotocols=["one", "two"]) as echo:
        assert (echo.subprotocol, "x-request-id" in echo.response.headers) == ("two", True)
        messages = ["é", "", b"\xff", bytes(LIMIT), *map(str, range(200))]
        for message in messages:
            echo.send(message)
        assert [echo.recv() for _ in messages] == messages
        echo.close(4000)
    assert sunglint.get(chat.log.until.remote(1)) == [4000]

    denials = []
    for path in ("/deny", "/missing", "/broken"):
        with pytest.raises(InvalidStatus) as denied:
            chat(path).close()
        denials.append(denied.value.response)
    assert [each.status_code for each in denials] == [401, 403, 500]
    assert denials[0].body == b"who?"

    with chat("/echo") as echo:
        assert close_after(echo, "close") == (4001, "as asked")
    for message in ("raise", "die"):
        with chat("/echo") as echo:
            assert close_after(echo, message) == (1011, "")


def test_a_message_over_the_limit_closes_with_1009_and_a_drain_with_1012(chat):
    with chat("/echo") as echo:
        masked_frame_head = b"\x82\xff" + (LIMIT + 1).to_bytes(8, "big")
        echo.socket.sendall(masked_frame_head)
        with pytest.raises(ConnectionClosed, match="1009"):
            echo.recv()
    sunglint.get(chat.log.until.remote(1))
    with chat("/echo") as echo:
        serve.delete("default")
        with pytest.raises(ConnectionClosed, match="1012"):
            echo.recv()
    assert sunglint.get(chat.log.until.remote(2)) == [1009, 1012]


def dial(port, path):
    raw = socket.create_connection(("127.0.0.1", port))
    raw.sendall(
        b"GET %s HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %s==\r\n\r\n" % (path, b"A" * 22)
    )
    return raw


def test_clients_that_hang_up_at_any_point_of_the_handshake_leave_every_slot_free(chat, port):
    slots = 5
    waiting = [dial(port, b"/hesitant") for _ in range(2 * slots)]
    sunglint.get(chat.log.until.remote(slots))
    for raw in waiting:
        raw.close()
    for step in range(200):
        with dial(port, b"/echo") as raw:
            select.select([raw], [], [], step * 1e-5)
    with contextlib.ExitStack() as stack:
        for echo in [stack.enter_context(chat("/echo")) for _ in range(slots)]:
            echo.send("here")
            assert echo.recv() == "here"


def test_each_side_is_held_back_while_the_other_does_not_read(chat, port, eventually):
    def opened(path):
        raw = dial(port, path)
        assert raw.recv(12) == b"HTTP/1.1 101"
        return raw

    with opened(b"/flood"), opened(b"/deaf") as deaf:
        eventually(lambda: chat.handle.count.remote().result())
        deaf.settimeout(0.5)
        frame = b"\x82\xff" + LIMIT.to_bytes(8, "big") + bytes(4 + LIMIT)
        with pytest.raises(TimeoutError):  # noqa: PT012
            for _ in range(100):
                deaf.sendall(frame)
        assert chat.handle.count.remote().result() < 50
    assert sunglint.get(chat.log.until.remote(1)) == ["flood"]
