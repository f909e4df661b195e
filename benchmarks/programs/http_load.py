"""What the serving programs share: a port on loopback, and load from wrk."""

import json
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import measure

MEGABYTE = b"x" * 1_000_000
_SECONDS = 8
_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n[%f, %f, %f, %d]", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
end
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return vacant.getsockname()[1]


def post(url, body=b"{}"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, body, timeout=120) as reply:
        return reply.read()


def post_when_up(url):
    """For a server that does not say when it is ready."""
    deadline = time.monotonic() + 120
    while True:
        try:
            return post(url)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def wrk(url, connections, body=b"{}"):
    """Requests a second, and the latency's p50 and p99 in ms. Any failed request is an error."""
    Path("body").write_bytes(body)
    Path("load.lua").write_text(_SCRIPT)
    options = ["-t1", f"-c{connections}", f"-d{measure.scaled(_SECONDS)}s", "--timeout=60s"]
    output = subprocess.check_output(["wrk", *options, "-s", "load.lua", url], text=True)
    *figures, failures = json.loads(output.splitlines()[-1])
    assert not failures, output
    return figures


def overhead(hello_url, echo_url):
    """The figures that every server gives: a handler that does nothing, and one that echoes."""
    figures = {}
    for connections in (1, 64):
        names = (f"{name}_{connections}" for name in ("per_s", "p50_ms", "p99_ms"))
        figures |= zip(names, wrk(hello_url, connections), strict=True)
    assert post(echo_url, MEGABYTE) == MEGABYTE
    return figures | {"megabytes": wrk(echo_url, 4, MEGABYTE)[0]}
