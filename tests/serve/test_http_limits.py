"""The ingress against clients that are large, slow, many or gone, on real sockets."""

import asyncio
import contextlib
import datetime
import http.client
import select
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.responses import Response

import sunglint
from sunglint import serve
from sunglint.serve._ingress.actor import ServeIngress
from sunglint.serve._ingress.uploads import Uploads
from sunglint.serve._routing import client as serve_client

MIB = 2**20


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1)
class Probe:
    def __init__(self, held):
        self.held = held

    async def __call__(self, request):
        match request.url.path:
            case "/hold":
                await self.held.enter.remote()
            case "/watch":
                await self.held.note.remote("began")
                while not await request.is_disconnected():
                    await asyncio.sleep(0.01)
                await self.held.note.remote("saw it go")
            case "/ids":
                return [serve.get_multiplexed_model_id(), request.headers.getlist("x-request-id")]
            case "/numpy":
                return np.bytes_(b"bytes")
            case "/last":
                return Response("last", headers={"Connection": "close"})
            case "/nothing":
                return Response(status_code=204)
            case "/unmeasured":
                response = Response("unmeasured")
                del response.headers["content-length"]
                return response
            case "/items":
                return ({"n": n} for n in range(1000))
            case "/endless":
                return self.endless()
        return f"{request.url.scheme} {request.url.path} {len(await request.body())}"

    async def endless(self):
        count = 0
        try:
            while True:
                yield bytes(MIB)
                count += 1
        finally:
            self.held.note.remote(count)


@pytest.fixture
def start(no_serve_yet, port, gate):
    """`start(**http_options)` serves a `Probe` with one slot, and returns its gate."""

    def start(deployment=Probe, logging_config=None, **options):
        held = gate()
        serve.start(http_options={"port": port, **options}, logging_config=logging_config)
        serve.run(deployment.bind(held))
        return held

    return start


@pytest.fixture
def dial(port):
    """`dial(data)` opens a connection and sends `data`."""
    with contextlib.ExitStack() as connections:

        def dial(data):
            connection = socket.create_connection(("127.0.0.1", port), timeout=30)
            connections.enter_context(connection).sendall(data)
            return connection

        yield dial


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: a", *headers, "", ""]).encode()


def reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def everything(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def test_http_1_1_in_its_less_common_forms(start, dial, client):
    start()
    asking = dial(head("POST /", "Expect: 100-continue", "Content-Length: 2"))
    assert asking.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    asking.sendall(b"hi")
    assert reply(asking) == (200, "http / 2")
    asking.sendall(head("POST /again", "Transfer-Encoding: chunked") + b"1\r\na\r\n")
    asking.sendall(b"2\r\nbc\r\n0\r\n\r\n")
    assert reply(asking) == (200, "http /again 3")

    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "Content-Length: 4")
    assert reply(dial(head("POST /", *offer) + b"body")) == (200, "http / 4")
    assert reply(dial(b"not http\r\n\r\n"))[0] == 400

    pipelined = b"".join(head(f"POST /{n}", "Content-Length: 1") + b"x" for n in range(50))
    replies = everything(dial(pipelined + head("GET /end", "Connection: close")))
    bodies = [each.partition(b"\r\n\r\n")[2] for each in replies.split(b"HTTP/1.1 200")[1:]]
    assert bodies == [b"http /%d 1" % n for n in range(50)] + [b"http /end 0"]

    assert client.get("/items").text == "".join(f'{{"n":{n}}}\n' for n in range(1000))
    assert (client.head("/endless").status_code, client.get("/").text) == (200, "http / 0")


def test_each_kind_of_reply_ends_where_its_head_says(start, dial):
    start()
    lines = ["GET /a", "HEAD /b", "GET /nothing", "GET /unmeasured", "GET /c", "GET /last"]
    connection = dial(b"".join(map(head, lines)))
    connection.settimeout(10)  # Far less than the keep-alive, which would also close it.
    replies = everything(connection).split(b"HTTP/1.1 ")[1:]
    assert [(int(each[:3]), each.split(b"\r\n\r\n", 1)[1]) for each in replies] == [
        (200, b"http /a 0"),
        (200, b""),
        (204, b""),
        (200, b"a\r\nunmeasured\r\n0\r\n\r\n"),
        (200, b"http /c 0"),
        (200, b"last"),
    ]
    assert b"connection: close" in everything(dial(head("GET /", "Connection: close")))


def test_rays_headers_are_read_and_a_strange_request_id_is_replaced(start, dial, client):
    held = start()
    odd = client.get("/ids", headers={"x-request-id": "<b> a", "serve_multiplexed_model_id": "m"})
    assert odd.json() == ["m", [odd.headers["x-request-id"]]]
    assert "<b>" not in odd.headers["x-request-id"]
    with dial(head("GET /watch", "x-request-disconnect-disabled: ?1")):
        sunglint.get(held.until.remote(1))
    assert sunglint.get(held.until.remote(2)) == ["began", "saw it go"]


def test_large_heads_and_slow_clients_are_answered(start, dial):
    timeouts = {"request_header_timeout_s": 0.5, "request_body_timeout_s": 0.5}
    start(max_request_header_bytes=2000, keep_alive_timeout_s=1, **timeouts)
    silent, late_head = dial(b""), dial(b"GET / HTTP/1.1\r\nHost")
    late_body = dial(head("POST /", "Content-Length: 10") + b"half")
    idle = dial(head("GET /", "a: " + "x" * 1900))
    assert reply(idle) == (200, "http / 0")
    for large in (head("GET /", "a: " + "x" * 2000), b"GET /" + b"x" * 10 * MIB):
        status, text = reply(dial(large))
        assert (status, "max_request_header_bytes" in text) == (431, True)
    for connection, option in ((late_head, "header"), (late_body, "body")):
        status, text = reply(connection)
        assert (status, f"request_{option}_timeout_s" in text) == (408, True)
    assert everything(silent) == everything(late_head) == everything(idle) == b""


def test_a_hundred_clients_that_hang_up_in_mid_body_hold_no_slot(start, dial, client):
    held = start()
    halves = [dial(head("POST /", "Content-Length: 10") + b"half") for _ in range(100)]
    assert client.get("/").text == "http / 0"
    for half in halves:
        half.close()
    assert client.get("/").text == "http / 0"
    with dial(head("GET /hold") * 3):  # Nor does one that has pipelined more.
        sunglint.get(held.until.remote(1))
    assert client.get("/").text == "http / 0"


def test_a_client_that_hangs_up_after_a_large_body_frees_its_slot_and_is_logged_as_499(
    start, dial, client, tmp_path, eventually
):
    held = start(logging_config={"logs_dir": str(tmp_path), "encoding": "JSON"})
    for count in range(1, 9):  # What matters is the size of the last piece that the ingress reads.
        body = bytes(count * 300_000)
        with dial(head("POST /hold", f"Content-Length: {len(body)}") + body):
            sunglint.get(held.until.remote(count), timeout=20)
    assert client.get("/", timeout=20).text == "http / 0"

    def statuses():
        lines = [line for log in tmp_path.rglob("proxy*") for line in log.read_text().splitlines()]
        return [line for line in lines if "POST /hold 499" in line]

    eventually(lambda: len(statuses()) == 8)


def test_a_pipelined_request_that_outlives_its_client_is_logged_with_its_own_status(
    start, dial, tmp_path, eventually
):
    held = start(logging_config={"logs_dir": str(tmp_path)})
    with dial(head("GET /watch", "x-request-disconnect-disabled: ?1") + head("GET /")):
        sunglint.get(held.until.remote(1), timeout=20)

    def log():
        return "".join(each.read_text() for each in tmp_path.rglob("proxy*"))

    eventually(lambda: "GET /watch" in log())
    assert "GET /watch 200" in log()
    assert "ERROR" not in log()


def test_a_subclass_of_bytes_is_sent_as_bytes(start, client):
    start()
    assert client.get("/numpy", timeout=20).text == "bytes"


def test_a_body_that_trickles_is_a_408_and_sooner_if_it_holds_others_up(start, dial):
    start(max_request_body_bytes=MIB, request_body_timeout_s=0.5)
    answered = threading.Event()

    def trickle(connection, piece):
        while not select.select([connection], [], [], 0.02)[0]:
            if answered.is_set():
                return None, ""
            connection.sendall(piece)
        return reply(connection)

    status, text = trickle(dial(head("POST /", "Content-Length: 1000")), b"x")
    assert (status, "min_request_body_bytes_per_s" in text) == (408, True)

    # Each is ten times as fast as it must be alone, but together they are over the budget.
    def upload():
        connection = dial(head("POST /", f"Content-Length: {MIB}") + bytes(MIB - 200_000))
        return trickle(connection, bytes(200))[0]

    with ThreadPoolExecutor(4) as threads:
        first = next(as_completed([threads.submit(upload) for _ in range(4)])).result()
        answered.set()
    assert first == 408


def test_a_request_times_out_in_a_replica_or_in_the_queue(start, dial):
    held = start(request_timeout_s=0.2)
    patient = dial(head("GET /hold", "x-request-timeout-seconds: 0"))
    sunglint.get(held.until.remote(1))
    assert reply(dial(head("GET /", "x-request-id: me"))) == (
        408,
        "Request me timed out after 0.2 s.",
    )
    patient.close()
    assert reply(dial(head("GET /hold")))[0] == 408
    assert reply(dial(head("GET /", "x-request-timeout-seconds: 30"))) == (200, "http / 0")


def test_overload_is_refused_before_the_body_is_read(start, dial, client):
    backpressure = {"status_code": 429, "retry_after_s": 0.5}
    held = start(Probe.options(max_queued_requests=2, backpressure_config=backpressure))
    running = dial(head("GET /hold"))
    sunglint.get(held.until.remote(1))
    crowd, refused = {dial(head("GET /")) for _ in range(50)}, []
    while len(crowd) > 2:
        for answered in select.select(crowd, [], [], 30)[0]:
            crowd.remove(answered)
            refused.append(reply(answered)[0])
    assert (refused, client.get("/").headers["retry-after"]) == ([429] * 48, "1")
    upload = dial(head("POST /", "Expect: 100-continue", "Content-Length: 1000000"))
    assert upload.recv(12) == b"HTTP/1.1 429"
    held.open.remote()
    assert [reply(each)[0] for each in (running, *crowd)] == [200] * 3


def test_a_reader_that_stops_holds_its_stream_back_and_is_dropped(start, dial, client):
    held = start(response_write_timeout_s=0.3)
    dial(head("GET /endless"))
    [made] = sunglint.get(held.until.remote(1))
    assert made < 50
    assert client.get("/").text == "http / 0"


def test_queued_uploads_are_left_unread_beyond_a_budget_and_all_finish(start, dial, client):
    held = start(max_request_body_bytes=20 * MIB)
    dial(head("GET /hold"))
    sunglint.get(held.until.remote(1))
    body, sent = bytes(20 * MIB), []

    def upload():
        connection = dial(head("POST /", f"Content-Length: {len(body)}"))
        connection.sendall(body)
        sent.append(connection)
        return reply(connection)

    with ThreadPoolExecutor(8) as threads:
        uploads = [threads.submit(upload) for _ in range(8)]
        assert client.get("/", headers={"x-request-timeout-seconds": "0.7"}).status_code == 408
        taken = len(sent)
        held.open.remote()
        assert [each.result() for each in uploads] == [(200, f"http / {len(body)}")] * 8
    assert taken <= 4


def test_one_upload_at_a_time_may_overdraw_the_budget():
    async def scenario():
        uploads = Uploads(MIB)
        for name in "abc":
            uploads.hold(name, MIB)
        uploads.hold("small", 100)
        waits = {name: asyncio.create_task(uploads.room(name)) for name in (*"abc", "small")}
        for released in "abc":
            await asyncio.sleep(0)
            yield [name for name, wait in waits.items() if wait.done()]
            uploads.release(released)

    async def steps():
        return [each async for each in scenario()]

    assert asyncio.run(steps()) == [["a", "small"], ["a", "b", "small"], ["a", "b", "c", "small"]]


def test_a_stopping_ingress_says_so_and_finishes_its_requests(
    no_serve_yet, port, gate, dial, client, eventually
):
    held = gate()
    serve.start(proxy_location="Disabled")
    serve.run(Probe.bind(held))
    table = sunglint.get(serve_client.current().controller.table.remote())
    ingress = sunglint.remote(num_cpus=0)(ServeIngress).remote()
    sunglint.get(ingress.start.remote(serve.HTTPOptions(port=port), table))
    accepted = dial(head("GET /hold"))
    sunglint.get(held.until.remote(1))
    stopped = ingress.stop.remote()
    eventually(lambda: client.get("/-/healthz").status_code == 503)
    assert client.get("/-/routes").status_code == 503
    held.open.remote()
    assert reply(accepted) == (200, "http /hold 0")
    sunglint.get(stopped)
    with pytest.raises(ConnectionRefusedError):
        dial(b"")
    sunglint.kill(ingress)


def test_https_with_an_encrypted_key_whose_wrong_password_is_explained(start, port, tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    years = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    pem, files = serialization.Encoding.PEM, (tmp_path / "cert", tmp_path / "key")
    files[0].write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    encryption = serialization.BestAvailableEncryption(b"right")
    files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    options = {"ssl_certfile": str(files[0]), "ssl_keyfile": str(files[1])}
    with pytest.raises(OSError, match="cannot use the certificate"):
        serve.start(http_options={"port": port, **options})
    start(**options, ssl_keyfile_password="right")
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname = False
    trust.load_verify_locations(files[0])
    sent = httpx.post(
        f"https://127.0.0.1:{port}", content=bytes(MIB), verify=trust, trust_env=False, timeout=60
    )
    assert sent.text == f"https / {MIB}"
