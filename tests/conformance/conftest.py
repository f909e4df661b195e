"""Fixtures for the suite that every engine must pass.

Workers cannot import a test module. So all that they run is either decorated with `@remote` or
defined inside a function, and travels by value.
"""

import os
import time

import pytest

import sunglint as ray
from sunglint.core import session
from sunglint.util import placement_group, remove_placement_group


@pytest.fixture
def signals(tmp_path):
    """Lets a test and its remote code wait for each other, by a way that bypasses the engine."""

    class Signals:
        def send(self, name, value=""):
            """Return how many times `name` has now been sent."""
            with open(tmp_path / f"signal-{name}", "a") as file:
                file.write(f"{value}\n")
            return len(self.values(name))

        def values(self, name):
            path = tmp_path / f"signal-{name}"
            return path.read_text().split("\n")[:-1] if path.exists() else []

        def wait(self, name, count=1):
            """Wait until `name` has been sent that often, and return the last value."""
            deadline = time.monotonic() + 45
            while len(values := self.values(name)) < count:
                if self.values("test-ended") or time.monotonic() > deadline:
                    raise AssertionError(f"{name!r} was sent {len(values)} of {count} times")
                time.sleep(0.005)
            return values[count - 1]

        def crash(self):
            os.kill(os.getpid(), 9)

    signals = Signals()
    yield signals
    signals.send("test-ended")


@pytest.fixture
def capabilities(shared_session):
    """The only way in which a test may differ between engines."""
    return session.engine().capabilities


@pytest.fixture
def spawn():
    """`spawn(actor_class, *args)` starts an actor that ends with the test."""
    actors = []

    def spawn(actor_class, *args, **kwargs):
        actors.append(actor_class.remote(*args, **kwargs))
        return actors[-1]

    yield spawn
    for actor in actors:
        ray.kill(actor)


@pytest.fixture
def reserve():
    """`placement_group`, for a group that ends with the test."""
    groups = []

    def reserve(*args, **kwargs):
        groups.append(placement_group(*args, **kwargs))
        return groups[-1]

    yield reserve
    for group in groups:
        remove_placement_group(group)


@pytest.fixture
def free(eventually):
    """`free(CPU=4)` waits until exactly those amounts are available."""

    def free(**amounts):
        def available():
            now = ray.available_resources()
            return {name: now.get(name, 0) for name in amounts}

        try:
            eventually(lambda: available() == amounts, timeout=20)
        except AssertionError:
            assert available() == amounts

    return free


@pytest.fixture
def gone(eventually):
    """`gone(pid)` waits until that process has ended."""
    import psutil

    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda pid: eventually(lambda: has_ended(pid), timeout=20)
