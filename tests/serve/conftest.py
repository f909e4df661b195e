"""Serve on a free port, and a way for a test to hold a handler at a known point."""

import asyncio

import httpx
import pytest

import sunglint
from sunglint import serve
from tests.ports import reserve_port


@pytest.fixture
def port():
    return reserve_port()


@pytest.fixture
def client(port):
    """An HTTP client for `port`, where nothing listens yet."""
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
        yield client


@pytest.fixture(scope="module")
def _module_session():
    sunglint.shutdown()
    yield
    sunglint.shutdown()


@pytest.fixture
def no_serve_yet(_module_session):
    """An embedded session with 2 CPUs, which lasts for the file. Serve ends with the test."""
    sunglint.init(num_cpus=2, ignore_reinit_error=True)
    yield
    if sunglint.is_initialized():
        serve.shutdown()


@pytest.fixture
def web(no_serve_yet, port, client):
    """Serve, listening on `port`. The value is an HTTP client for it."""
    serve.start(http_options={"port": port})
    return client


@pytest.fixture
def gate():
    """`gate()` starts an actor whose `enter` waits until `open`."""

    @sunglint.remote(num_cpus=0)
    class Gate:
        def __init__(self):
            self.entered = []
            self.changed = asyncio.Condition()
            self.opened = asyncio.Event()

        async def note(self, who=None):
            async with self.changed:
                self.entered.append(who)
                self.changed.notify_all()

        async def enter(self, who=None):
            await self.note(who)
            await self.opened.wait()

        async def until(self, count):
            async with self.changed:
                await self.changed.wait_for(lambda: len(self.entered) >= count)
            return self.entered

        async def open(self):
            self.opened.set()

    return Gate.remote
