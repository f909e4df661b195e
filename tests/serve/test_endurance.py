"""Serve under steady load, through many changes and many requests. `make soak` runs it in full."""

import asyncio
import contextlib
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sunglint import serve
from sunglint.serve import _deploying

CHANGES = int(os.environ.get("SUNGLINT_TEST_CHANGES", 4))
REQUESTS = int(os.environ.get("SUNGLINT_TEST_REQUESTS", 10_000))
CONNECTIONS = 8
MOST_GROWTH_BYTES = 8 * 2**20
"""For each process. A leak of 10 bytes a request passes it in a million."""


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    def __init__(self, version):
        self.version = version

    async def __call__(self, number):
        return [self.version, number]


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, model):
        self.model = model

    async def ask(self, number):
        return await self.model.remote(number)

    async def __call__(self, request):
        return await self.ask(await request.json())


@contextlib.asynccontextmanager
async def over_http(port):
    """One connection, which is never reopened. A bare socket leaves the CPU to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def ask(number):
        body = b"%d" % number
        writer.write(b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % len(body) + body)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        length = int(head.partition(b"content-length: ")[2].partition(b"\r\n")[0])
        return json.loads(await reader.readexactly(length))

    try:
        yield ask
    finally:
        writer.close()
        await writer.wait_closed()


async def load(port, handle, numbers, versions):
    """Ask for each number once, and count in `versions` who answered. Any failure is raised."""

    async def client(way):
        async with way as ask:
            for number in numbers:
                version, echoed = await ask(number)
                assert echoed == number
                versions[version] += 1

    ways = [over_http(port) for _ in range(CONNECTIONS)]
    await asyncio.gather(*map(client, [*ways, contextlib.nullcontext(handle.ask.remote)]))


def until(event):
    number = 0
    while not event.is_set():
        yield (number := number + 1)


def replicas(name):
    return serve.status().applications["default"].deployments[name].replica_states


def usage():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {each.pid: (each.memory_info().rss, each.num_fds()) for each in family}


@pytest.mark.usefixtures("web")
def test_rolling_updates_and_resizes_lose_no_request(port, eventually):
    def deploy(version):
        quiet = {"enable_access_log": False}
        app = Front.bind(Model.bind(version))
        return serve.run(app, logging_config=quiet, external_scaler_enabled=True)

    ended, versions = threading.Event(), Counter()
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(asyncio.run, load(port, deploy(0), until(ended), versions))
        try:
            for version in range(1, CHANGES + 1):
                deploy(version)
                eventually(lambda version=version: versions[version] or traffic.done())
            for turn in range(CHANGES):
                name, size = ("Front", "Model")[turn % 2], (4, 3, 1, 1)[turn % 4]
                _deploying.scale("default", name, size)
                eventually(lambda name=name, size=size: replicas(name) == {"RUNNING": size})
        finally:
            ended.set()
        traffic.result()
    assert set(versions) >= set(range(1, CHANGES + 1))
    print(f"{versions.total():,} requests, {CHANGES} updates and {CHANGES} resizes: none lost")


@pytest.mark.usefixtures("web")
def test_many_requests_leave_memory_and_open_files_flat(port, eventually):
    handle = serve.run(Front.bind(Model.bind(0)), logging_config={"enable_access_log": False})
    versions, warming = Counter(), REQUESTS // 10
    asyncio.run(load(port, handle, iter(range(warming)), versions))
    before = usage()
    asyncio.run(load(port, handle, iter(range(REQUESTS)), versions))
    assert versions == {0: warming + REQUESTS}

    def grown():
        """Idle workers may have ended. A new process counts whole."""
        return [
            (memory - before.get(pid, (0, 0))[0], files - before.get(pid, (0, 0))[1])
            for pid, (memory, files) in usage().items()
        ]

    eventually(lambda: max(files for _, files in grown()) <= 0)
    most = max(memory for memory, _ in grown())
    assert most < MOST_GROWTH_BYTES
    print(f"{REQUESTS:,} requests: the process that grew most took {most / 2**20:.2f} MiB more")
