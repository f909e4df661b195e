"""What is refused before anything starts."""

import subprocess
import sys

import pytest

import sunglint
from sunglint import serve
from sunglint.serve._definition.build import Builder


def hello():
    return "hello"


def test_options_are_laid_over_the_decorators_and_leave_it_unchanged():
    first = serve.deployment(num_replicas=2, ray_actor_options={"memory": 1})(hello)
    second = first.options(name="other", max_ongoing_requests=9)
    assert (first.name, first.num_replicas, first.max_ongoing_requests) == ("hello", 2, 5)
    assert (second.name, second.num_replicas, second.max_ongoing_requests) == ("other", 2, 9)
    assert second.ray_actor_options == {"num_cpus": 1, "memory": 1}


def test_auto_autoscales_from_1_to_100_except_where_the_config_says_otherwise():
    def settings(**options):
        config = serve.deployment(num_replicas="auto", **options)(hello).autoscaling_config
        return config.model_dump(exclude_unset=True)

    assert settings() == {"min_replicas": 1, "max_replicas": 100}
    assert settings(autoscaling_config={"min_replicas": 3, "upscale_delay_s": 1}) == {
        "min_replicas": 3,
        "max_replicas": 100,
        "upscale_delay_s": 1,
    }


def test_the_later_of_a_fixed_size_and_autoscaling_replaces_the_earlier():
    fixed = serve.deployment(num_replicas="auto")(hello).options(num_replicas=3)
    assert (fixed.num_replicas, fixed.autoscaling_config) == (3, None)
    scaled = fixed.options(autoscaling_config={"min_replicas": 0, "max_replicas": 2})
    [spec] = Builder("app", "/").build(scaled.bind()).deployments
    assert (spec.num_replicas, spec.autoscaling_config.max_replicas) == (0, 2)


def test_a_setting_is_checked_when_it_is_assigned_and_a_password_is_not_shown():
    options = serve.HTTPOptions(ssl_keyfile="k", ssl_certfile="c", ssl_keyfile_password="hunter2")
    with pytest.raises(TypeError, match="port must be an int"):
        options.port = "80"
    assert "hunter2" not in repr(options)


def test_an_autoscaled_deployment_cannot_have_an_external_scaler():
    inner = serve.deployment(num_replicas="auto")(hello).bind()
    outer = serve.deployment(dict).bind(inner=inner)
    with pytest.raises(ValueError, match=r"^Deployment 'hello' autoscales"):
        Builder("app", "/", external_scaler_enabled=True).build(outer)


@pytest.mark.parametrize(
    ("limit", "batching", "warns"),
    [
        (5, {}, True),
        (10, {}, False),
        (10, {"max_concurrent_batches": 2}, True),
        (5, {"max_batch_size": 100, "batch_size_fn": sum}, False),
    ],
)
def test_a_batch_that_cannot_fill_is_warned_of(limit, batching, warns):
    @serve.deployment(max_ongoing_requests=limit)
    class Model:
        @serve.batch(**batching)
        async def predict(self, items):
            return items

    builder = Builder("app", "/")
    builder.build(Model.bind())
    named = ["predict()" in each and "Raise max_ongoing" in each for each in builder.warnings()]
    assert named == [True] * warns


def test_rays_import_paths_give_the_same_objects():
    program = """
from ray import serve
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve.api import RunTarget, get_replica_context, ingress, multiplexed, run
from ray.serve.autoscaling_policy import default_autoscaling_policy
from ray.serve.batching import batch
from ray.serve.config import AutoscalingConfig, AutoscalingContext, BackpressureConfig
from ray.serve.context import ReplicaContext
from ray.serve.deployment import Application, Deployment
from ray.serve.exceptions import BackPressureError
from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator
from ray.serve.metrics import Counter, Gauge, Histogram
from ray.serve.schema import LoggingConfig, ReplicaRank, ServeStatus
assert (run, batch, Application) == (serve.run, serve.batch, serve.Application)
assert isinstance(serve.deployment(dict), Deployment)
"""
    command = [sys.executable, "-m", "sunglint", "run", "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_replica": 2}, TypeError, "Did you mean 'num_replicas'"),
        ({"max_concurrent_queries": 2}, TypeError, "It is now max_ongoing_requests"),
        ({"autoscaling_config": {"target_num_ongoing_requests_per_replica": 2}}, TypeError, "now"),
        ({"num_replicas": 0}, ValueError, "num_replicas must be at least 1"),
        ({"num_replicas": "2"}, TypeError, "num_replicas must be an int"),
        ({"num_replicas": "Auto"}, TypeError, 'an int or "auto"'),
        ({"num_replicas": 2, "autoscaling_config": {}}, ValueError, "Leave one out"),
        ({"autoscaling_config": {"max_replica": 2}}, TypeError, "Did you mean 'max_replicas'"),
        ({"max_queued_requests": 0}, ValueError, "at least 1, or -1"),
        ({"backpressure_config": {"status_code": 500}}, ValueError, "503 or 429"),
        ({"backpressure_config": {"retry_after": 1}}, TypeError, "Did you mean 'retry_after_s'"),
        ({"logging_config": {"encoding": "XML"}}, ValueError, "Choose from: JSON, TEXT"),
        ({"logging_config": {"log_level": "DEBUGG"}}, ValueError, "Did you mean 'DEBUG'"),
        ({"logging_config": {"enable_access_log": "no"}}, TypeError, "true or false"),
        ({"rolling_update_percentage": 20}, ValueError, "is a fraction"),
        ({"max_surge_percent": 101}, ValueError, "from 0 to 100"),
        ({"placement_group_bundles": [{}]}, ValueError, "support 'placement_group_bundles'"),
        ({"ray_actor_options": {"num_cpu": 1}}, ValueError, "Did you mean 'num_cpus'"),
        ({"ray_actor_options": {"num_cpus": -1}}, ValueError, "num_cpus must be"),
        ({"route_prefix": "/a"}, ValueError, r"Pass it to serve.run\(\)"),
        ({"user_config": {"a": 1}}, ValueError, "reconfigure method"),
    ],
)
def test_a_bad_deployment_option_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        serve.deployment(**options)(hello)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: serve.run(d), TypeError, r"Call hello.bind\(\)"),
        (lambda d: serve.run(d.bind(), route_prefix="a"), ValueError, "must start with"),
        (lambda d: serve.run(d.bind(), route_prefix="/a/"), ValueError, "not end with"),
        (lambda d: serve.run(d.bind(), name=""), ValueError, "name must not be empty"),
        (lambda d: serve.run(d.bind(), nmae="a"), TypeError, "Did you mean 'name'"),
        (lambda d: d.bind(1), ValueError, "takes no arguments"),
        (lambda d: d(), RuntimeError, "cannot be called"),
        (lambda d: serve.start(http_options={"prot": 1}), TypeError, "Did you mean 'port'"),
        (lambda d: serve.start(http_options={"port": 70000}), ValueError, "1 to 65535"),
        (lambda d: serve.start(http_options={"ssl_keyfile": "k"}), ValueError, "needs both"),
        (lambda d: serve.start(http_options={"host": None}), ValueError, '"Disabled"'),
        (lambda d: serve.HTTPOptions(location="HeadOnly"), ValueError, "now proxy_location"),
        (lambda d: serve.start(grpc_options={}), ValueError, "'grpc_options'"),
        (lambda d: serve.start("Headonly"), ValueError, "Did you mean 'HeadOnly'"),
        (lambda d: serve.TracingConfig, AttributeError, "does not provide serve.TracingConfig"),
        (
            lambda d: serve.config.gRPCOptions,
            AttributeError,
            "not provide serve.config.gRPCOptions",
        ),
        (
            lambda d: serve.run(d.bind(), _local_testing_mode=True),
            ValueError,
            "_local_testing_mode",
        ),
        (lambda d: serve.run_many([]), ValueError, "at least one"),
        (lambda d: serve.run_many([d.bind()]), TypeError, "serve.RunTarget"),
        (lambda d: serve.run_many([serve.RunTarget(d.bind())] * 2), ValueError, "name 'default'"),
    ],
)
def test_a_bad_call_is_refused_before_a_session_starts(call, error, message):
    with pytest.raises(error, match=message):
        call(serve.deployment(hello))
    assert not sunglint.is_initialized()


def test_a_missing_extra_says_what_to_install():
    program = "import sys; sys.modules['starlette'] = None; import sunglint.serve"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'needs starlette. Install it with: pip install "sunglint[serve]"' in ended.stderr
