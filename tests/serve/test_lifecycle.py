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

import pytest

import sunglint
from sunglint import serve
from sunglint.exceptions import ActorDiedError
from sunglint.serve._definition.build import Builder
from sunglint.serve._routing import client as _client
from sunglint.serve.exceptions import DeploymentUnavailableError
from sunglint.serve.schema import DeploymentStatusOverview
from sunglint.util.state import list_events
from tests.serve.watching import controller, is_gone, traffic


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


def test_status_follows_an_application_from_run_to_shutdown(web, port, model, eventually):
    handle = serve.run(model.options(num_replicas=2).bind())
    assert (status().status, list(serve.status().proxies.values())) == ("RUNNING", ["HEALTHY"])
    assert status().deployments == {
        "Model": DeploymentStatusOverview("HEALTHY", "CONFIG_UPDATE_COMPLETED", {"RUNNING": 2}, "")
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
    handle = serve.run(sized.bind("v0"))
    with traffic(lambda: web.get("/").text, lambda: handle.remote().result()) as replies:
        for version in ("v1", "v2", "v3"):
            serve.run(sized.bind(version))
            assert (web.get("/").text, handle.remote().result()) == (version, version)
            eventually(lambda version=version: version in replies)
        with pytest.raises(RuntimeError, match="no weights"):
            serve.run(sized.bind("broken"))
        with pytest.raises(RuntimeError, match="Its node has 2 CPUs"):
            serve.run(model.options(num_replicas=3).bind("too large"))
        assert web.get("/").text == "v3"
    assert set(replies) <= {"v0", "v1", "v2", "v3"}


def test_requests_are_answered_while_the_next_version_is_in_its_constructor(web, model, gate):
    held = gate()

    @serve.deployment(name="Model")
    class Slow:
        async def __init__(self):
            await held.enter.remote()

        def __call__(self):
            return "v2"

    serve.run(model.bind())
    with ThreadPoolExecutor() as pool:
        deployed = pool.submit(serve.run, Slow.bind())
        sunglint.get(held.until.remote(1))
        assert ([web.get("/").text for _ in range(3)], status().status) == (["v1"] * 3, "DEPLOYING")
        held.open.remote()
        assert deployed.result().remote().result() == web.get("/").text == "v2"


def test_resizing_loses_no_request_and_holds_where_the_cpus_end(web, model, eventually):
    handle = serve.run(model.bind(), external_scaler_enabled=True)

    def scale(count):
        return sunglint.get(controller().scale.remote("default", "Model", count))

    def shown():
        return status().deployments["Model"]

    with traffic(lambda: web.get("/").text, lambda: handle.remote().result()) as replies:
        for count in (2, 1, 2, 1):
            assert scale(count) is None
            eventually(lambda count=count: shown().replica_states == {"RUNNING": count})
        scale(3)
        eventually(lambda: "1 CPU for each of 3 replicas. Its node has 2 CPUs" in shown().message)
        eventually(lambda: shown().replica_states == {"RUNNING": 2})
        assert (status().status, shown().status) == ("RUNNING", "UPSCALING")
    assert (set(replies), scale(-1)) == (
        {"v1"},
        "The number of replicas must be 0 or more, not -1.",
    )


def test_a_downscale_lets_the_requests_inside_finish(web, model, gate, eventually):
    pair = model.options(num_replicas=2, max_ongoing_requests=1)
    handle, held = serve.run(pair.bind(), external_scaler_enabled=True), gate()
    inside = [handle.hold.remote(held) for _ in range(2)]
    pids = sunglint.get(held.until.remote(2))
    sunglint.get(controller().scale.remote("default", "Model", 0))
    assert status().deployments["Model"].replica_states == {"STOPPING": 2}
    held.open.remote()
    assert [each.result() for each in inside] == ["v1"] * 2
    eventually(lambda: all(map(is_gone, pids)))


def test_unchanged_code_is_reconfigured_in_place_and_a_bad_config_is_undone(web, eventually):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Tuned:
        def reconfigure(self, config):
            self.config = config
            assert config != "bad", "unusable"

        def __call__(self):
            context = serve.get_replica_context()
            return [os.getpid(), self.config, context.rank.rank, context.world_size]

    def deploy(**options):
        environment = _client.current().engine.identity().environment
        spec = Builder("default", "/", environment, code_version="one").build(
            Tuned.options(**options).bind()
        )
        return sunglint.get(controller().deploy.remote(spec))[0]

    assert deploy(user_config="first") is None
    pid = web.get("/").json()[0]
    with traffic(lambda: web.get("/").json()):
        assert deploy(user_config="second", max_ongoing_requests=1) is None
        assert web.get("/").json() == [pid, "second", 0, 1]
        assert "AssertionError: unusable" in deploy(user_config="bad")
        assert (web.get("/").json(), status().status) == ([pid, "second", 0, 1], "DEPLOY_FAILED")
        assert deploy(user_config="third", num_replicas=2) is None
        eventually(lambda: web.get("/").json() == [pid, "third", 0, 2])
        eventually(lambda: web.get("/").json()[1:] == ["third", 1, 2])


def test_a_port_in_use_is_named_and_what_runs_goes_on(no_serve_yet, model, port, client):
    handle = serve.run(model.bind(), route_prefix=None)
    with traffic(lambda: handle.remote().result()), socket.create_server(("127.0.0.1", port)):
        with pytest.raises(OSError, match=f"{port}.*in use"):
            serve.start(http_options={"port": port})
        assert (status().status, serve.status().proxies) == ("RUNNING", {})
    serve.start(http_options={"port": port})
    assert client.get("/-/healthz").text == "success"


def test_other_http_options_are_refused_by_what_differs(web, port):
    with pytest.raises(ValueError, match=rf"already running with port={port}\. Call"):
        serve.start(http_options={"port": port - 1})
    with pytest.raises(ValueError, match=r"already running with proxy_location='EveryNode'\. Call"):
        serve.start("HeadOnly", {"port": port})


def test_a_killed_replica_fails_only_its_own_request_and_is_replaced(web, model, gate, eventually):
    handle, held = serve.run(model.options(max_ongoing_requests=1).bind()), gate()
    inside = handle.hold.remote(held)
    [pid] = sunglint.get(held.until.remote(1))
    queued = handle.pid.remote()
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


def test_a_replica_that_fails_its_first_health_check_fails_the_run(web):
    @serve.deployment
    class Sick:
        def check_health(self):
            raise ConnectionError("no database")

    with pytest.raises(RuntimeError, match=r"(?s)'Sick' failed to start.*no database"):
        serve.run(Sick.bind())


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


FROM_ZERO = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}


@pytest.mark.parametrize("end", [lambda: serve.delete("default"), serve.shutdown])
def test_requests_that_wait_for_a_starting_replica_finish_first(web, gate, eventually, end):
    held = gate()

    @serve.deployment(autoscaling_config=FROM_ZERO)
    class Sleeper:
        async def __init__(self):
            await held.enter.remote()

        def __call__(self, request=None):
            return "awake"

    handle = serve.run(Sleeper.bind())
    with ThreadPoolExecutor() as pool:
        over_http = pool.submit(web.get, "/")
        sunglint.get(held.until.remote(1))
        accepted = handle.remote()
        ended = pool.submit(end)
        eventually(lambda: web.get("/-/routes").json() == {})
        assert (web.get("/").status_code, status().status) == (404, "DELETING")
        eventually(lambda: _client.current()._routers.table.apps["default"].closed)
        with pytest.raises(DeploymentUnavailableError, match="deleted"):
            handle.remote().result()
        held.open.remote()
        assert (over_http.result().text, accepted.result(), ended.result()) == (
            "awake",
            "awake",
            None,
        )


@pytest.mark.parametrize("options", [{}, {"autoscaling_config": FROM_ZERO}], ids=["up", "at zero"])
def test_a_first_call_made_just_before_a_delete_is_answered(web, model, options):
    accepted = serve.run(model.options(**options).bind()).remote()
    serve.delete("default")
    assert accepted.result() == "v1"


def test_a_request_inside_a_deleted_application_can_wake_its_callee(web, model, gate, eventually):
    held = gate()

    @serve.deployment
    class Front:
        def __init__(self, back):
            self.back = back

        async def __call__(self):
            await held.enter.remote()
            return await self.back.remote()

    accepted = serve.run(Front.bind(model.options(autoscaling_config=FROM_ZERO).bind())).remote()
    sunglint.get(held.until.remote(1))
    serve.delete("default", _blocking=False)
    eventually(lambda: status().deployments["Front"].replica_states == {"STOPPING": 1})
    held.open.remote()
    assert accepted.result() == "v1"
    eventually(lambda: serve.status().applications == {})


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

    def story(kind, *keys):
        return [tuple(e.fields[key] for key in keys) for e in events if e.kind == f"serve.{kind}"]

    assert story("application", "status") == [
        ("DEPLOYING",),
        ("RUNNING",),
        ("DELETING",),
        ("DELETED",),
    ]
    assert story("deployment", "status", "target") == [
        ("UPDATING", 1),
        ("HEALTHY", 1),
        ("DELETED", 0),
    ]
    states = "PENDING", "STARTING", "STANDBY", "RUNNING", "RETIRED", "STOPPING", "STOPPED"
    assert story("replica", "replica", "state") == [("Model#1", state) for state in states]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_replicas_socket_is_private_and_goes_with_it(web, model, crashes):
    pid = serve.run(model.bind()).pid.remote().result()
    [replica] = sunglint.get(_client.current().controller.table.remote()).apps["default"].replicas
    folder = pathlib.Path(replica.address.path).parent
    assert (stat.S_IMODE(folder.stat().st_mode), replica.address.tcp) == (0o700, None)
    if crashes:
        os.kill(pid, signal.SIGKILL)
    serve.delete("default")
    assert not folder.exists()


@pytest.mark.parametrize("exit_code", [0, -signal.SIGTERM], ids=["exit", "SIGTERM"])
def test_an_application_outlives_the_ray_program_that_deployed_it(web, tmp_path, exit_code):
    (tmp_path / "greeting.py").write_text("import ray\ndef greet(): return ray.__name__\n")
    (tmp_path / "deploy.py").write_text(
        "import signal, sys, ray, greeting\n"
        "from ray import serve\n"
        "ray.init(address=sys.argv[1])\n"
        "serve.run(serve.deployment(greeting.greet).bind())\n"
        f"if {exit_code}: signal.raise_signal(signal.SIGTERM); signal.pause()\n"
    )
    address = sunglint.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "sunglint", "run", tmp_path / "deploy.py", address]
    assert subprocess.run(command).returncode == exit_code
    assert web.get("/").text == serve.get_app_handle("default").remote().result() == "sunglint"


def test_a_call_that_is_waiting_when_the_session_ends_fails(web, model, gate):
    handle, held = serve.run(model.options(max_ongoing_requests=1).bind()), gate()
    _inside = handle.hold.remote(held)
    sunglint.get(held.until.remote(1))
    queued = handle.remote()
    sunglint.shutdown()
    with pytest.raises(DeploymentUnavailableError):
        queued.result()
    assert not sunglint.is_initialized()
