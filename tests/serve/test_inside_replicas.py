"""What user code meets in a real replica, and what real traffic leaves in logs and metrics."""

import asyncio
import json
import logging
import re
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sunglint
from sunglint import serve
from sunglint.core import session
from sunglint.metrics.definitions import serve as definitions
from sunglint.serve.exceptions import RayServeException

FREE = {"ray_actor_options": {"num_cpus": 0}}
one_engine = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


@pytest.fixture(scope="module")
def _exporting(engine, request):
    sunglint.shutdown()
    if engine == "ray":
        sunglint.init(request.getfixturevalue("ray_address"), metrics_export_port=0)
    else:
        sunglint.init(num_cpus=2, metrics_export_port=0)
    yield
    sunglint.shutdown()


@pytest.fixture(autouse=True)
def _no_session_left_by_others():
    """This file's tests share theirs."""


@pytest.fixture
def logs(_exporting, port, tmp_path):
    """Starts Serve. `logs(prefix)` is the text of the log files with that prefix."""
    serve.start(http_options={"port": port}, logging_config={"logs_dir": str(tmp_path)})
    yield lambda prefix: "".join(each.read_text() for each in tmp_path.glob(f"{prefix}*"))
    serve.shutdown()


def scrape():
    text = httpx.get(session.engine().session.metrics_url, trust_env=False, verify=False).text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def totals(name, *keys, **wanted):
    sums = {}
    for sample in scrape():
        if sample.name == name and wanted.items() <= sample.labels.items():
            key = tuple(sample.labels.get(each, "") for each in keys)
            sums[key] = sums.get(key, 0) + sample.value
    return sums


def test_the_replica_context_is_refused_elsewhere():
    with pytest.raises(RayServeException, match="outside a replica"):
        serve.get_replica_context()


def test_a_replica_knows_itself_its_request_and_its_models(logs, client, tmp_path):
    @serve.deployment(user_config=2, **FREE)
    class Host:
        def __init__(self):
            me = serve.get_replica_context()
            self.me = [me.app_name, me.deployment, me.rank.rank, me.world_size, me.servable_object]

        def reconfigure(self, size):
            self.predict.set_max_batch_size(size)

        @serve.multiplexed
        async def load(self, model_id):
            return model_id.upper()

        @serve.batch(max_batch_size=1, batch_wait_timeout_s=3600)
        async def predict(self, items):
            model = await self.load(serve.get_multiplexed_model_id())
            return [(model, sorted(items))] * len(items)

        def __call__(self, request):
            model = asyncio.run(self.load(serve.get_multiplexed_model_id()))
            return [*self.me, serve.get_replica_context().servable_object is self, model]

        def grow(self):
            self.reconfigure(50)

        async def __del__(self):
            with open(tmp_path / "ended", "a") as file:
                file.write("once")

    handle = serve.run(Host.bind(), name="app")
    reply = client.get("/", headers={"serve_multiplexed_model_id": "a"})
    assert reply.json() == ["app", "Host", 0, 1, None, True, "A"]
    calls = [handle.options(multiplexed_model_id=m).predict.remote(n) for n, m in enumerate("abab")]
    assert [call.result() for call in calls] == [("A", [0, 2]), ("B", [1, 3])] * 2
    handle.grow.remote().result()
    assert "Raise max_ongoing_requests to 50" in logs("replica_app_Host")
    serve.delete("app")
    assert logs("ended") == "once"


@one_engine
def test_each_line_names_its_request_in_the_encoding_asked_for(logs, client, tmp_path, eventually):
    def speak(request):
        logging.getLogger("ray.serve").info("said %s", request.url.query, extra={"user": 7})
        logging.getLogger("ray.serve").debug("whispered")

    own = {"logs_dir": str(tmp_path), "encoding": "JSON"}
    quiet = {"logs_dir": str(tmp_path), "log_level": "DEBUG", "enable_access_log": False}
    base = serve.deployment(speak, **FREE)
    serve.run(base.bind(), name="text", route_prefix="/text")
    serve.run(base.bind(), name="json", route_prefix="/json", logging_config=own)
    quiet_app = base.options(logging_config=quiet).bind()
    serve.run(quiet_app, name="quiet", route_prefix="/quiet", logging_config=own)
    for name in ("quiet", "json", "text"):
        client.get(f"/{name}/x%0Ay?hi", headers={"x-request-id": f"id-{name}"})
    eventually(lambda: "id-text" in logs("proxy"))
    proxy_log = logs("proxy")
    for name in ("quiet", "json", "text"):
        serve.delete(name)

    def plain(text):
        return re.sub(r"\S+ \S+,\d{3} (\w+) \S+", r"\1", re.sub(r"[\d.]+ms", "T", text))

    assert plain(proxy_log).endswith("INFO proxy id-text /text -- GET /text/x\\ny 200 T\n")
    assert plain(logs("replica_text")).splitlines() == [
        "INFO text_speak id-text /text -- said hi",
        "INFO text_speak id-text /text -- GET /text/x\\ny 200 T",
    ]
    assert plain(logs("replica_quiet")).splitlines() == [
        "INFO quiet_speak id-quiet /quiet -- said hi",
        "DEBUG quiet_speak id-quiet /quiet -- whispered",
    ]
    said, access = map(json.loads, logs("replica_json").splitlines())
    common = {"request_id": "id-json", "route": "/json", "deployment": "speak"}
    assert said.items() >= (common | {"message": "said hi", "user": 7}).items()
    assert access.items() >= (common | {"application": "json", "levelname": "INFO"}).items()


@one_engine
def test_what_cannot_work_is_said_at_deploy_time(logs, caplog):
    @serve.deployment(logging_config={"logs_dir": "/dev/null/logs"}, **FREE)
    class Model:
        @serve.batch
        async def __call__(self, items): ...

    with pytest.raises(RuntimeError, match="cannot write its logs to '/dev/null/logs'"):
        serve.run(Model.bind())
    assert "Raise max_ongoing_requests to 10, or lower max_batch_size to 5." in caplog.text


@one_engine
def test_a_logs_dir_that_start_refuses_is_not_kept(logs):
    with pytest.raises(OSError, match="cannot write its logs to '/dev/null/logs'"):
        serve.start(logging_config={"logs_dir": "/dev/null/logs"})
    assert serve.run(serve.deployment(**FREE)(lambda: 1).bind()).remote().result() == 1


def test_traffic_gives_every_declared_metric_and_the_right_values(logs, client, port, eventually):
    seen = serve.metrics.Counter("seen", tag_keys=("route", "kind"))
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 50}

    @serve.deployment(
        user_config={}, autoscaling_config=scaling, health_check_period_s=0.05, **FREE
    )
    class Model:
        is_sick = False

        def reconfigure(self, config): ...

        def check_health(self):
            assert not self.is_sick

        def sicken(self):
            self.is_sick = True

        def record_autoscaling_stats(self):
            raise OSError

        @serve.multiplexed(max_num_models_per_replica=1)
        async def load(self, model_id): ...

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=0)
        async def predict(self, items):
            return items

        async def __call__(self, request):
            if request.method == "PUT":
                raise KeyError
            seen.inc(tags={"kind": "good"})
            await self.load(request.url.path)
            return await self.predict(1)

    handle = serve.run(Model.bind(), name="m", route_prefix="/m")
    for number in range(3):
        assert client.get(f"/m/{number}").text == "1"
        assert client.get(f"/nowhere/{number}").status_code == 404
    assert client.put("/m").status_code == 500
    for method in (b"PURGE", b"LOCK"):
        with socket.create_connection(("127.0.0.1", port)) as raw:
            raw.sendall(method + b" /none HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert raw.recv(12) == b"HTTP/1.1 404"

    def becomes(expected, name, *keys, **wanted):
        wanted = {"application": "m"} | wanted
        eventually(lambda: totals(f"ray_{name}", *keys, **wanted) == expected)

    by_status = {("/m", "GET", "200"): 3, ("/m", "PUT", "500"): 1}
    becomes(by_status, "serve_num_http_requests_total", "route", "method", "status_code")
    becomes(by_status, "serve_http_request_latency_ms_count", "route", "method", "status_code")
    unrouted = {("", "GET"): 3, ("", "OTHER"): 2}
    errors = "ray_serve_num_http_error_requests_total"
    eventually(lambda: totals(errors, "route", "method", error_code="404") == unrouted)
    becomes({("Model",): 1}, "serve_num_deployment_http_error_requests_total", "deployment")
    becomes({("/m",): 4}, "serve_num_router_requests_total", "route")
    becomes({("/m",): 3}, "serve_deployment_request_counter_total", "route")
    becomes({("KeyError",): 1}, "serve_deployment_error_counter_total", "exception_type")
    becomes({(): 4}, "serve_deployment_processing_latency_ms_bucket", le="600000.0")
    becomes({(): 0}, "serve_replica_processing_queries")
    becomes({("predict",): 150}, "serve_batch_utilization_percent_sum", "function_name")
    becomes({(): 2}, "serve_multiplexed_model_unload_latency_ms_count")
    becomes({(): 1}, "serve_num_multiplexed_models")
    becomes({(): 6}, "serve_deployment_status")
    becomes({("Model", "/m", "good"): 3}, "seen_total", "deployment", "route", "kind")

    def name_of(each):
        return each.exported_name + ("_count" if each.kind == "histogram" else "")

    def missing(declared):
        emitted = {sample.name for sample in scrape()}
        return [each.name for each in declared if name_of(each) not in emitted]

    # A replica's gauges go with it.
    gauges = [each for each in definitions.ALL if each.kind == "gauge"]
    eventually(lambda: not missing([*gauges, definitions.AUTOSCALING_STATS_FAILURES]))
    handle.sicken.remote().result()
    eventually(lambda: not missing(set(definitions.ALL) - set(gauges)))
    becomes({(): 1}, "serve_health_check_failures_total")
