"""Serve through the death of its controller, its ingress, and the program that runs it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from msgspec import structs

import sunglint
from sunglint import serve
from sunglint.core import session
from sunglint.core.resources import node_spec
from sunglint.serve._control.controller import ServeController
from sunglint.serve._control.ingress_actor import ServeIngress
from sunglint.serve._control.launch import CONTROLLER_NAME
from sunglint.serve._control.wards import NAMESPACE, Wards, actor_class
from sunglint.serve._routing import router as routing
from sunglint.serve.config import HTTPOptions
from sunglint.serve.exceptions import DeploymentUnavailableError
from sunglint.util.state import list_actors
from tests.serve.watching import controller, is_gone, traffic, wards


@pytest.fixture
def model():
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Model:
        async def __init__(self, gate=None):
            if gate is not None:
                await gate.enter.remote(os.getpid())

        def __call__(self, request=None):
            return os.getpid()

    return Model


def pid_of(class_name):
    filters = [("class_name", "=", class_name), ("state", "=", "ALIVE")]
    return next((each.pid for each in list_actors(filters=filters) if not is_gone(each.pid)), None)


def kill_controller(eventually):
    pid = eventually(lambda: pid_of("ServeController"))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))


def test_traffic_goes_on_and_nothing_restarts_when_the_controller_is_killed(web, model, eventually):
    handle = serve.run(model.options(num_replicas=2).bind())
    before, ingress = (wards(), serve.status()), pid_of("ServeIngress")
    calls = (lambda: web.get("/").json(), lambda: handle.remote().result())
    with traffic(*calls) as pids:
        for _ in range(3):
            kill_controller(eventually)
            pids.append(serve.get_app_handle("default").remote().result())
        eventually(lambda: (wards(), serve.status()) == before)
        eventually(lambda: len(set(pids)) == 2)
    assert (len(set(pids)), pid_of("ServeIngress")) == (2, ingress)
    os.kill(pids[0], signal.SIGKILL)
    eventually(lambda: web.get("/").json() not in pids)
    serve.shutdown()
    assert wards() == []


def test_requests_do_not_wait_for_a_controller_that_is_frozen(web, model):
    handle = serve.run(model.bind())
    frozen = psutil.Process(pid_of("ServeController"))
    frozen.suspend()
    try:
        assert web.get("/").json() == handle.options(method_name="__call__").remote().result()
    finally:
        frozen.resume()


def test_a_request_waits_for_a_controller_that_is_slow_to_replace_the_last_replica(
    web, model, eventually, monkeypatch
):
    def failed_connects(router, link):
        on_link_down(router, link)
        failures.append(link)

    failures, on_link_down = [], routing.Router.on_link_down
    monkeypatch.setattr(routing.Router, "on_link_down", failed_connects)
    monkeypatch.setattr(routing, "_RECONNECT_S", 0.1)
    handle = serve.run(model.bind())
    replica, frozen = handle.remote().result(), psutil.Process(pid_of("ServeController"))
    frozen.suspend()
    try:
        os.kill(replica, signal.SIGKILL)
        eventually(lambda: is_gone(replica))
        waiting = handle.remote()
        eventually(lambda: len(failures) > 2 * routing._CONNECT_ATTEMPTS)
    finally:
        frozen.resume()
    assert waiting.result() != replica


def test_a_deploy_carries_on_through_the_controllers_death(web, model, gate, eventually):
    old, held = serve.run(model.bind()).remote().result(), gate()
    with ThreadPoolExecutor() as pool, traffic(lambda: web.get("/").json()):
        deployed = pool.submit(serve.run, model.bind(held))
        [new] = sunglint.get(held.until.remote(1))
        kill_controller(eventually)
        assert serve.status().applications["default"].status == "DEPLOYING"
        kill_controller(eventually)
        held.open.remote()
        assert deployed.result().remote().result() == web.get("/").json() == new
    eventually(lambda: is_gone(old) and len(wards()) == 2)
    assert sunglint.get(held.until.remote(0)) == [new]


def test_a_request_waits_through_a_replacement_that_is_killed_as_it_starts(web, gate, eventually):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Model:
        async def __init__(self, arrivals, held):
            await arrivals.note.remote(os.getpid())
            if len(await arrivals.until.remote(0)) == 2:
                await held.enter.remote()

        def __call__(self):
            return os.getpid()

    def kill(count):
        os.kill(pid := sunglint.get(arrivals.until.remote(count))[-1], signal.SIGKILL)
        eventually(lambda: is_gone(pid))

    handle = serve.run(Model.bind(arrivals := gate(), held := gate()))
    kill(1)
    sunglint.get(held.until.remote(1))
    waiting = handle.remote()
    kill(2)
    assert waiting.result() == sunglint.get(arrivals.until.remote(3))[-1]


def test_what_dies_together_with_the_controller_is_replaced(web, model, eventually):
    handle = serve.run(model.bind())
    replica, frozen = handle.remote().result(), psutil.Process(pid_of("ServeController"))
    frozen.suspend()
    for pid in (replica, pid_of("ServeIngress"), frozen.pid):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: is_gone(pid))

    def over_http():
        with contextlib.suppress(httpx.TransportError):
            return web.get("/").json()

    assert eventually(over_http) == handle.remote().result() != replica
    assert (len(wards()), list(serve.status().proxies.values())) == (2, ["HEALTHY"])


def test_a_controller_that_is_ended_for_good_leaves_nothing_behind(web, port, model, eventually):
    handle = serve.run(model.bind())
    pids = handle.remote().result(), pid_of("ServeIngress")
    sunglint.kill(controller())
    eventually(lambda: all(map(is_gone, pids)) and wards() == [])
    with pytest.raises(DeploymentUnavailableError):
        handle.remote().result()
    serve.start(http_options={"port": port})
    assert serve.run(model.bind()).remote().result() == web.get("/").json()


PROGRAM = """
import asyncio, pathlib, select, signal, sys, threading, time
import sunglint
from sunglint import serve

port, folder, blocking = int(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3] == "True"

@serve.deployment
class Slow:
    async def __call__(self):
        (folder / "entered").touch()
        while not (folder / "finish").exists():
            await asyncio.sleep(0.01)
        return "finished"

    def __del__(self):
        (folder / "ended").touch()

def say_when_blocking():
    while signal.getsignal(signal.SIGTERM) is not signal.default_int_handler:
        time.sleep(0.01)
    (folder / "running").touch()

threading.Thread(target=say_when_blocking, daemon=True).start()
sunglint.init("local", num_cpus=1)
serve.start(http_options={"port": port})
serve.run(Slow.bind(), blocking=blocking)
(folder / "running").touch()
# Python handles a signal that comes just before a blocking call only when that call returns.
while not select.select([sys.stdin], [], [], 0.1)[0]:
    pass
"""


@pytest.mark.parametrize(
    ("blocking", "signalled", "exit_code"),
    [(True, True, 0), (False, True, -signal.SIGTERM), (False, False, 0)],
    ids=["SIGTERM while blocking", "SIGTERM", "plain exit"],
)
def test_accepted_requests_finish_when_the_program_ends(
    port, client, tmp_path, eventually, blocking, signalled, exit_code
):
    def routes():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/-/routes").text

    command = [sys.executable, "-c", PROGRAM, str(port), tmp_path, str(blocking)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as program, ThreadPoolExecutor() as pool:
        try:
            eventually((tmp_path / "running").exists)
            assert "default" in routes()
            accepted = pool.submit(client.get, "/")
            eventually((tmp_path / "entered").exists)
            if signalled:
                program.terminate()
            else:
                program.stdin.close()
            eventually(lambda: "default" not in (routes() or ""))
            (tmp_path / "finish").touch()
            assert accepted.result().text == "finished"
            if blocking:
                program.stdin.close()
            assert (program.wait(), (tmp_path / "ended").exists()) == (exit_code, True)
        finally:
            program.kill()


def test_ingresses_follow_the_machines_as_they_come_die_drain_and_go(port, model, eventually):
    class ManyMachines(ServeController):
        """Sees each virtual node as a machine, whose address is its label."""

        def __init__(self):
            engine = session.engine()
            engine.capabilities = structs.replace(engine.capabilities, shared_disk=False)
            nodes = engine.nodes
            engine.nodes = lambda: [structs.replace(n, address=n.labels["host"]) for n in nodes()]

            class OwnAddress(ServeIngress):
                async def start(self, options, table):
                    own = session.engine().identity().node_id
                    [host] = [
                        n.labels["host"] for n in session.engine().nodes() if n.node_id == own
                    ]
                    return await super().start(HTTPOptions(host=host, port=options.port), table)

            swaps, start = {ServeIngress: OwnAddress}, Wards.start
            Wards.start = lambda own, cls, *a, **k: start(own, swaps.get(cls, cls), *a, **k)

    def answers(host):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{host}:{port}/", trust_env=False, verify=False).is_success

    def healthy_on(*node_ids):
        return serve.status().proxies == dict.fromkeys(node_ids, "HEALTHY")

    def add(host):
        return cluster.add_node(node_spec(num_cpus=1, labels={"host": host}))

    try:
        socket.create_server(("127.0.0.2", 0)).close()
    except OSError:
        pytest.skip("needs more than one loopback address")
    sunglint.shutdown()
    head = node_spec(num_cpus=0, labels={"host": "127.0.0.1"})
    cluster = session.load_engine("embedded").start_cluster(head)
    try:
        sunglint.init(cluster.address)
        named = {"name": CONTROLLER_NAME, "namespace": NAMESPACE, "lifetime": "detached"}
        at_home = {"label_selector": {"host": "127.0.0.1"}}
        restarting = {"max_restarts": -1, "max_task_retries": -1}
        actor_class(ManyMachines).options(**named, **at_home, **restarting).remote()
        second = add("127.0.0.2")
        serve.start(http_options={"port": port})
        serve.run(model.options(ray_actor_options={"num_cpus": 0, **at_home}).bind())
        assert (answers("127.0.0.1"), answers("127.0.0.2")) == (True, True)
        third = add("127.0.0.3")
        eventually(lambda: healthy_on(cluster.head_id, second, third) and answers("127.0.0.3"))
        beside_it, before = add("127.0.0.3"), wards()
        sunglint.kill(controller(), no_restart=False)
        eventually(lambda: healthy_on(cluster.head_id, second, third))
        assert wards() == before
        cluster.drain_node(second, 600)
        cluster.remove_node(third)
        eventually(lambda: healthy_on(cluster.head_id, beside_it) and answers("127.0.0.3"))
        assert not answers("127.0.0.2")
        serve.shutdown()
        assert wards() == []
    finally:
        sunglint.shutdown()
        cluster.shutdown()
