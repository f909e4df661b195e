"""Serve's part: two deployments in a row, under a steady load over HTTP and through a handle."""

import asyncio
import functools
import http.client
import itertools
import time
from typing import NamedTuple

from sunglint import serve
from sunglint.exceptions import ActorDiedError
from sunglint.serve._routing import client
from sunglint.serve._routing.loop_thread import LoopThread
from tests.faults.log import ANY_WORKER
from tests.faults.notes import note, take_role
from tests.faults.programs import Lane
from tests.faults.promises import Broken, wait_until_none

CLIENTS_EACH_WAY = 2
PAUSE_S = {"embedded": 0.01, "ray": 0.1}
REPLICAS = {"Front": 2, "Model": 1}
END_A_REPLICA = {"kill replica", "kill node", "drain node", ANY_WORKER}
END_AN_INGRESS = {"kill ingress", ANY_WORKER}
RESET_S = 1.0
"""Between Ray's nodes, a request that is sent just after its replica's death can fail too."""


@serve.deployment(num_replicas=REPLICAS["Model"], ray_actor_options={"num_cpus": 0.25})
class Model:
    def __init__(self):
        take_role("replica")

    async def __call__(self, number):
        note("served", number=number)
        await asyncio.sleep(0.02)
        return -number


@serve.deployment(num_replicas=REPLICAS["Front"], ray_actor_options={"num_cpus": 0.25})
class Front:
    def __init__(self, model):
        take_role("replica")
        self.model = model

    async def ask(self, number):
        return await self.model.remote(number)

    async def __call__(self, request):
        return await self.ask(await request.json())


class Failure(NamedTuple):
    """An error that the docs allow, but only from a fault of one of these kinds."""

    words: str
    kinds: set


class Tally:
    """Checks each answer, and that no request runs twice."""

    def __init__(self, log, reset_s=0.0):
        self._log, self._reset_s = log, reset_s
        self._served = set()
        self.failed = []

    def hear(self, note):
        if note["kind"] == "served":
            if note["number"] in self._served:
                raise Broken(f"Request {note['number']} ran twice.")
            self._served.add(note["number"])

    def check(self, number, answer, sent, last_good):
        """`last_good` is when this client sent the last request that succeeded."""
        if not isinstance(answer, Failure):
            if answer != -number:
                raise Broken(f"Request {number} got the answer {answer!r}.")
            return True
        since = last_good if answer.kinds is END_AN_INGRESS else sent - self._reset_s
        if not self._log.has(answer.kinds, since, time.monotonic()):
            raise Broken(f"Request {number} failed, and no fault allows that: {answer.words}")
        self.failed.append(number)
        return False


def start_the_loop_of_handles():
    """It lasts as long as the process, and so does a spare descriptor from its first socket."""

    async def listen_once():
        server = await asyncio.start_server(print, "127.0.0.1", 0)
        server.close()
        await server.wait_closed()

    client._thread = LoopThread("serve-handles")
    asyncio.run(client._thread.run(listen_once()))


def over_http(connection, number):
    try:
        connection.request("POST", "/", b"%d" % number)
        reply = connection.getresponse()
        body = reply.read()
    except (ConnectionError, http.client.IncompleteRead) as error:
        connection.close()
        return Failure(repr(error), END_AN_INGRESS)
    if reply.status == 200:
        return int(body)
    return Failure(f"{reply.status} {body}", END_A_REPLICA if reply.status == 500 else set())


def through_handle(handle, number):
    try:
        return handle.ask.remote(number).result()
    except ActorDiedError as error:
        return Failure(repr(error), END_A_REPLICA)


class Serving:
    """A client has no timeout and one request at a time, so an unanswered one stops it."""

    def __init__(self, scene):
        self._scene, self._numbers = scene, itertools.count(1)
        self._tally = Tally(scene.log, RESET_S if scene.engine == "ray" else 0)
        scene.listeners.append(self._tally.hear)
        self._port = scene.port
        self._answered = {}
        self.lanes = []
        for way, number in itertools.product(("HTTP", "handle"), range(CLIENTS_EACH_WAY)):
            self._answered[name := f"{way} client {number}"] = 0
            self.lanes.append(Lane(name, functools.partial(self._work, name, way)))

    def deploy(self):
        serve.start(http_options={"port": self._port})
        self._handle = serve.run(
            Front.bind(Model.bind()), logging_config={"enable_access_log": False}
        )

    def progress(self):
        return {f"{name} has had no answer": (count, 2) for name, count in self._answered.items()}

    def _work(self, name, way):
        connection, last_good = http.client.HTTPConnection("127.0.0.1", self._port), 0
        ask, means = (over_http, connection) if way == "HTTP" else (through_handle, self._handle)
        for number in itertools.takewhile(self._scene.goes_on, self._numbers):
            sent = time.monotonic()
            if self._tally.check(number, ask(means, number), sent, last_good):
                last_good = sent
                self._answered[name] += 1
            time.sleep(PAUSE_S[self._scene.engine])
        connection.close()

    def finish(self):
        wait_until_none(self._missing_replicas)
        serve.shutdown()
        answered, failed = sum(self._answered.values()), len(self._tally.failed)
        return f"{answered:,} answers and {failed:,} errors that the docs allow"

    def _missing_replicas(self):
        deployments = serve.status().applications["default"].deployments
        found = {name: each.replica_states for name, each in deployments.items()}
        if found != {name: {"RUNNING": count} for name, count in REPLICAS.items()}:
            return f"Serve has these replicas: {found}"
        return None
