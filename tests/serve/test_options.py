"""What is refused before anything starts."""

import subprocess
import sys

import pytest

import sunglint
from sunglint import serve


def hello():
    return "hello"


def test_options_are_laid_over_the_decorators_and_leave_it_unchanged():
    first = serve.deployment(num_replicas=2, ray_actor_options={"memory": 1})(hello)
    second = first.options(name="other", max_ongoing_requests=9)
    assert (first.name, first.num_replicas, first.max_ongoing_requests) == ("hello", 2, 5)
    assert (second.name, second.num_replicas, second.max_ongoing_requests) == ("other", 2, 9)
    assert second.ray_actor_options == {"num_cpus": 1, "memory": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_replica": 2}, TypeError, "Did you mean 'num_replicas'"),
        ({"num_replicas": 0}, ValueError, "num_replicas must be at least 1"),
        ({"num_replicas": "2"}, TypeError, "num_replicas must be an int"),
        ({"num_replicas": "auto"}, ValueError, 'does not support num_replicas="auto"'),
        ({"autoscaling_config": {}}, ValueError, "does not support 'autoscaling_config'"),
        ({"max_queued_requests": 5}, ValueError, "does not support 'max_queued_requests'"),
        ({"logging_config": {"encoding": "JSON"}}, ValueError, "does not support logging_config"),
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
        (lambda d: serve.start(http_options={"ssl_keyfile": "k"}), ValueError, "'ssl_keyfile'"),
        (lambda d: serve.start(grpc_options={}), ValueError, "'grpc_options'"),
        (lambda d: serve.start("Headonly"), ValueError, "Did you mean 'HeadOnly'"),
        (lambda d: serve.batch, AttributeError, "does not provide serve.batch"),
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
