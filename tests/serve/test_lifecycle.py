"""Deploying, replacing, losing and deleting replicas."""

import os
import pathlib
import signal
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sunglint
from sunglint import serve
from sunglint.exceptions import ActorDiedError
from sunglint.serve._routing import client as _client
from sunglint.serve.exceptions import DeploymentUnavailableError
from sunglint.serve.schema import DeploymentStatusOverview
from sunglint.util.state import list_events


@pytest.fixture
def model():
    @serve.deployment
    class Model:
        def __init__(self, version="v1", broken_by=None):
            if version == "broken" or (broken_by and broken_by.exists()):
                raise FileNotFoundError("no weights")
            self.version = version

        def __call__(self, request=None):
            return self.version

        def pid(self):
            return os.getpid()

        async def hold(self, gate):
            await gate.enter.remote(os.getpid())
            return self.version

    return Model


def status():
    return serve.status().applications["default"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_status_follows_an_application_from_run_to_shutdown(web, port, model, eventually):
    handle = serve.run(model.options(num_replicas=2).bind())
    assert (status().status, list(serve.status().proxies.values())) == ("RUNNING", ["HEALTHY"])
    assert status().deployments == {
        "Model": DeploymentStatusOverview("HEALTHY", {"RUNNING": 2}, "")
    }
    pid = handle.pid.remote().result()
    serve.shutdown()
    assert serve.status() == serve.schema.ServeStatus()
    with pytest.raises(DeploymentUnavailableError, match="Serve is not running"):
        handle.remote()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    eventually(lambda: is_gone(pid))
    serve.start(http_options={"port": port})
    serve.run(model.bind("again"))
    assert (web.get("/").text, handle.remote().result()) == ("again", "again")


def test_a_constructor_that_raises_fails_the_run_with_its_traceback(web, model, eventually):
    with pytest.raises(
        RuntimeError,
        match=r"(?s)'Model' failed to start.*test_lifecycle.py.*raise File.*no weights",
    ):
        serve.run(model.bind("broken"))
    assert (status().status, "no weights" in status().message) == ("DEPLOY_FAILED", True)
    eventually(lambda: sunglint.available_resources().get("CPU") == 2)
    assert serve.run(model.bind()).remote().result() == "v1"


def test_what_cannot_fit_or_be_pickled_is_refused_and_the_old_version_goes_on(web, model):
    serve.run(model.bind())
    with pytest.raises(RuntimeError, match=r"1 CPU for each of 3 replicas\. Its node has 2 CPUs"):
        serve.run(model.options(num_replicas=3).bind("v2"))
    with pytest.raises(TypeError, match="'Model' or its arguments cannot be pickled"):
        serve.run(model.bind(threading.Lock()))
    assert (status().status, web.get("/").text) == ("RUNNING", "v1")


@pytest.mark.parametrize("cpus", [0, 1, 2], ids=["side by side", "one at a time", "queueing"])
def test_no_request_is_lost_to_a_deploy_or_to_one_that_fails(web, model, cpus, eventually):
    sized = model.options(num_replicas=1 if cpus == 2 else 2, ray_actor_options={"num_cpus": cpus})
    handle, done, replies = serve.run(sized.bind("v0")), threading.Event(), []

    def load(call):
        while not done.is_set():
            replies.append(call())

    with ThreadPoolExecutor() as pool:
        calls = [lambda: web.get("/").text, lambda: handle.remote().result()] * 2
        loads = [pool.submit(load, call) for call in calls]
        try:
            for version in ("v1", "v2", "v3"):
                serve.run(sized.bind(version))
                assert (web.get("/").text, handle.remote().result()) == (version, version)
                eventually(lambda version=version: version in replies)
            with pytest.raises(RuntimeError, match="no weights"):
                serve.run(sized.bind("broken"))
            assert web.get("/").text == "v3"
        finally:
            done.set()
    assert [each.exception() for each in loads] == [None] * 4
    assert set(replies) <= {"v0", "v1", "v2", "v3"}


def test_a_killed_replica_fails_only_its_own_request_and_is_replaced(web, model, gate, eventually):
    handle, held = serve.run(model.options(max_ongoing_requests=1).bind()), gate()
    inside, queued = handle.hold.remote(held), handle.pid.remote()
    [pid] = sunglint.get(held.until.remote(1))
    os.kill(pid, signal.SIGKILL)
    assert web.get("/").text == "v1"
    with pytest.raises(ActorDiedError, match="died during this request"):
        inside.result()
    assert queued.result() != pid
    eventually(lambda: status().status == "RUNNING")


def test_a_replica_that_cannot_be_replaced_gives_503_until_it_can(web, model, tmp_path, eventually):
    handle = serve.run(model.bind(broken_by=tmp_path / "broken"))
    (tmp_path / "broken").touch()
    pid = handle.pid.remote().result()
    os.kill(pid, signal.SIGKILL)
    assert web.get("/").status_code == 503
    with pytest.raises(DeploymentUnavailableError, match="no weights"):
        handle.remote().result()
    assert status().status == "UNHEALTHY"
    (tmp_path / "broken").unlink()
    eventually(lambda: web.get("/").text == "v1")


def test_a_replica_whose_health_check_raises_is_replaced(web, eventually):
    @serve.deployment(health_check_period_s=0.01)
    class Frail:
        sick = False

        def __call__(self, sicken=False):
            self.sick |= sicken
            return os.getpid()

        def check_health(self):
            assert not self.sick

    handle = serve.run(Frail.bind())
    first = handle.remote(sicken=True).result()
    assert eventually(lambda: handle.remote().result() != first)


def test_delete_finishes_accepted_requests_and_then_runs_del(web, model, gate, eventually):
    held = gate()

    @serve.deployment(max_ongoing_requests=1)
    class Front:
        def __init__(self, back):
            self.back = back

        async def __call__(self):
            await held.enter.remote("call")
            return await self.back.remote()

        async def __del__(self):
            await held.note.remote("del")

    handle = serve.run(Front.bind(model.bind()))
    accepted = [handle.remote() for _ in range(3)]
    sunglint.get(held.until.remote(1))
    serve.delete("default", _blocking=False)
    eventually(lambda: web.get("/-/routes").json() == {})
    assert status().status == "DELETING"
    held.open.remote()
    assert [response.result() for response in accepted] == ["v1"] * 3
    serve.delete("default")
    assert sunglint.get(held.until.remote(0)) == ["call"] * 3 + ["del"]
    with pytest.raises(DeploymentUnavailableError, match="deleted"):
        handle.remote().result()


def test_a_request_that_outlasts_the_graceful_timeout_fails(web, model, gate):
    handle, held = serve.run(model.options(graceful_shutdown_timeout_s=0).bind()), gate()
    stuck = handle.hold.remote(held)
    sunglint.get(held.until.remote(1))
    serve.delete("default")
    with pytest.raises(ActorDiedError):
        stuck.result()


def test_the_history_tells_an_applications_story(web, model):
    serve.run(model.bind(), name="story")
    serve.delete("story")
    events = sorted(
        list_events(filters=[("subject", "=", "serve/story")]), key=lambda e: e.sequence
    )
    assert [event.fields.get("status") or event.fields["state"] for event in events] == [
        *("PENDING", "DEPLOYING", "STARTING", "STANDBY", "RUNNING", "RUNNING"),
        *("RETIRED", "STOPPING", "DELETING", "STOPPED", "DELETED"),
    ]


def test_a_replicas_socket_is_private_and_goes_with_it(web, model):
    serve.run(model.bind())
    [replica] = sunglint.get(_client.current().controller.table.remote()).apps["default"].replicas
    folder = pathlib.Path(replica.address.path).parent
    assert (stat.S_IMODE(folder.stat().st_mode), replica.address.tcp) == (0o700, None)
    serve.delete("default")
    assert not folder.exists()


def test_without_its_controller_serve_fails_calls_and_can_start_again(web, model, eventually):
    handle = serve.run(model.bind())
    pid = handle.pid.remote().result()
    sunglint.kill(sunglint.get_actor(_client.CONTROLLER_NAME, _client.NAMESPACE))
    eventually(lambda: is_gone(pid))
    with pytest.raises(DeploymentUnavailableError):
        handle.remote().result()
    assert serve.run(model.bind("v2"), route_prefix=None).remote().result() == "v2"


def test_an_application_outlives_the_ray_program_that_deployed_it(web, tmp_path):
    (tmp_path / "greeting.py").write_text("import ray\ndef greet(): return ray.__name__\n")
    (tmp_path / "deploy.py").write_text(
        "import sys, ray, greeting\n"
        "from ray import serve\n"
        "ray.init(address=sys.argv[1])\n"
        "serve.run(serve.deployment(greeting.greet).bind())\n"
    )
    address = sunglint.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "sunglint", "run", tmp_path / "deploy.py", address]
    subprocess.run(command, check=True)
    assert web.get("/").text == serve.get_app_handle("default").remote().result() == "sunglint"


def test_a_call_that_is_waiting_when_the_session_ends_fails(web, model, gate):
    handle, held = serve.run(model.options(max_ongoing_requests=1).bind()), gate()
    _, queued = handle.hold.remote(held), handle.remote()
    sunglint.get(held.until.remote(1))
    sunglint.shutdown()
    with pytest.raises(DeploymentUnavailableError):
        queued.result()
    assert not sunglint.is_initialized()
