"""Cancelling tasks and actors' calls."""

import asyncio
import os
import time

import pytest

import sunglint as ray
from sunglint.exceptions import TaskCancelledError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


@pytest.fixture
def linger(signals):
    def linger():
        try:
            signals.send("started", os.getpid())
            return signals.wait("go")
        except KeyboardInterrupt:
            signals.send("interrupted")
            raise

    return linger


def assert_cancelled(ref):
    with pytest.raises(TaskCancelledError):
        ray.get(ref, timeout=30)


def test_a_running_task_is_interrupted_and_not_retried(linger, signals):
    ref = call.options(retry_exceptions=True).remote(linger)
    signals.wait("started")
    ray.cancel(ref)
    assert_cancelled(ref)
    signals.wait("interrupted")
    assert len(signals.values("started")) == 1


def test_force_kills_the_worker_and_does_not_retry(linger, signals, gone, free):
    ref = call.remote(linger)
    pid = signals.wait("started")
    ray.cancel(ref, force=True)
    assert_cancelled(ref)
    gone(pid)
    free(CPU=4)
    assert (signals.values("started"), signals.values("interrupted")) == ([pid], [])


def test_a_task_that_waits_for_resources_never_runs(linger, signals):
    whole = call.options(num_cpus=4)
    running = whole.remote(linger)
    signals.wait("started")
    queued, kept = whole.remote(signals.send, "ran"), whole.remote(str, "kept")
    ray.cancel(queued)
    assert_cancelled(queued)
    signals.send("go", "unharmed")
    assert ray.get([running, kept]) == ["unharmed", "kept"]
    assert signals.values("ran") == []


def test_a_task_that_waits_for_an_argument_is_cancelled_with_its_dependants(linger, signals):
    source = call.remote(linger)
    waiting = call.remote(str, source)
    dependant = call.remote(str, waiting)
    ray.cancel(waiting)
    assert_cancelled(waiting)
    assert_cancelled(dependant)
    signals.send("go", "unharmed")
    assert ray.get(source) == "unharmed"


def test_cancelling_a_finished_task_changes_nothing():
    ref = call.remote(str, "done")
    ray.get(ref)
    ray.cancel(ref)
    ray.cancel(ref, force=True)
    assert ray.get(ref) == "done"


@pytest.mark.parametrize("recursive", [True, False])
def test_children_are_cancelled_only_if_recursive(linger, signals, recursive):
    def child():
        linger()
        signals.send("finished")

    parent = call.remote(lambda: ray.get(call.remote(child)))
    signals.wait("started")
    ray.cancel(parent, recursive=recursive)
    assert_cancelled(parent)
    if not recursive:
        signals.send("go")
    signals.wait("interrupted" if recursive else "finished")


def test_a_cancel_never_lands_on_another_task():
    refs = [call.remote(lambda i: time.sleep(0.001) or i, i) for i in range(200)]
    for ref in refs[::2]:
        ray.cancel(ref)
    assert ray.get(refs[1::2], timeout=60) == list(range(1, 200, 2))
    assert ray.wait(refs, num_returns=200, timeout=30)[1] == []


def test_a_plain_method_only_sees_a_flag_and_a_queued_one_never_runs(spawn, signals, capabilities):
    def watch():
        signals.send("started")
        while not ray.get_runtime_context().is_canceled():
            time.sleep(0.005)
        signals.send("noticed")

    actor = spawn(Actor)
    running, queued = actor.call.remote(watch), actor.call.remote(signals.send, "ran")
    signals.wait("started")
    with pytest.raises(ValueError, match="force"):
        ray.cancel(running, force=True)
    ray.cancel(queued)
    ray.cancel(running)
    signals.wait("noticed")
    assert_cancelled(running)
    assert_cancelled(queued)
    assert not ray.get(actor.call.remote(lambda: ray.get_runtime_context().is_canceled()))
    assert len(signals.values("ran")) <= (0 if capabilities.cancel_stops_queued_calls else 1)


def test_an_async_method_is_cancelled_through_asyncio(spawn, signals):
    @ray.remote
    class Sleeper:
        async def sleep(self, seconds):
            try:
                signals.send("started")
                return await asyncio.sleep(seconds, "woke")
            except asyncio.CancelledError:
                signals.send("cancelled")
                raise

    sleeper = spawn(Sleeper)
    ref = sleeper.sleep.remote(60)
    signals.wait("started")
    ray.cancel(ref)
    assert_cancelled(ref)
    signals.wait("cancelled")
    assert ray.get(sleeper.sleep.remote(0)) == "woke"
