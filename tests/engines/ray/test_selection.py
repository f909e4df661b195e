"""Which engine a program gets, and what is refused before Ray starts."""

import subprocess
import sys

import pytest

import sunglint
from sunglint.core.session import choose_engine


@pytest.mark.parametrize(
    ("name", "address", "variables", "expected"),
    [
        (None, None, {}, "embedded"),
        (None, "auto", {}, "embedded"),
        ("ray", None, {}, "ray"),
        (None, None, {"SUNGLINT_ENGINE": "ray"}, "ray"),
        (None, "local", {"SUNGLINT_ENGINE": "ray"}, "ray"),
        (None, "head:6379", {}, "ray"),
        (None, "[::1]:6379", {"SUNGLINT_ENGINE": "embedded"}, "ray"),
        (None, "sunglint:///tmp/s", {"SUNGLINT_ENGINE": "ray"}, "embedded"),
        (None, None, {"RAY_ADDRESS": "head:6379"}, "ray"),
        (None, "auto", {"RAY_ADDRESS": "head:6379"}, "ray"),
        (None, None, {"RAY_ADDRESS": ""}, "embedded"),
        (None, "local", {"RAY_ADDRESS": "head:6379"}, "embedded"),
        (None, None, {"RAY_ADDRESS": "head:6379", "SUNGLINT_ENGINE": "embedded"}, "embedded"),
        ("embedded", None, {"RAY_ADDRESS": "head:6379", "SUNGLINT_ENGINE": "ray"}, "embedded"),
    ],
)
def test_the_call_comes_before_the_environment(monkeypatch, name, address, variables, expected):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert choose_engine(name, address) == expected


def test_an_old_ray_is_refused_with_both_versions(monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.9.3")
    with pytest.raises(RuntimeError, match=r"needs Ray 2\.61 or newer, and this is Ray 2\.9\.3"):
        sunglint.init(engine="ray")


def test_ray_client_is_refused_by_name():
    with pytest.raises(ValueError, match=r"Ray Client.*ray job submit"):
        sunglint.init("ray://127.0.0.1:10001")


def test_a_cluster_that_exists_takes_no_node_arguments():
    with pytest.raises(ValueError, match="cannot set num_cpus or labels"):
        sunglint.init("127.0.0.1:6379", num_cpus=0, labels={"a": "b"})


@pytest.mark.parametrize(
    ("preamble", "advice"),
    [
        ("sunglint.alias_as_ray()", "sunglint migrate"),
        ("sys.modules['ray'] = None", 'pip install "sunglint[ray]"'),
    ],
)
def test_without_the_real_ray_it_says_what_to_do(preamble, advice):
    program = f"import sys, sunglint; {preamble}; sunglint.init(engine='ray')"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 1
    assert advice in ended.stderr.splitlines()[-1]
