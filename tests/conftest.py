"""Fixtures that every test folder shares."""

import os
import time

import pytest

import sunglint


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the suite away from the user's history and sessions."""
    os.environ["SUNGLINT_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture
def start():
    """`start(**init_arguments)` opens a session that ends with the test."""

    def start(**arguments):
        sunglint.init(**{"num_cpus": 2, **arguments})

    yield start
    sunglint.shutdown()


@pytest.fixture
def session(start):
    """A session with 2 CPUs."""
    start()


@pytest.fixture
def eventually():
    """`eventually(check)` returns check()'s first true value, or fails the test."""

    def eventually(check, timeout=30):
        deadline = time.monotonic() + timeout
        while not (value := check()):
            assert time.monotonic() < deadline, f"still false after {timeout} s: {check}"
            time.sleep(0.01)
        return value

    return eventually
