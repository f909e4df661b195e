"""How actors die, restart and retry."""

import asyncio
import atexit
import os
import subprocess
import sys
import time

import pytest

import sunglint as ray
from sunglint.actor import exit_actor
from sunglint.exceptions import ActorDiedError, RayActorError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
class Worker:
    def __init__(self, on_start=None):
        self.calls = 0
        if on_start:
            on_start()

    def count(self):
        self.calls += 1
        return self.calls

    def call(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()


def test_a_failed_constructor_fails_every_call_with_its_traceback(spawn, signals):
    def load_model():
        signals.send("attempt")
        raise OSError("no such model")

    worker = spawn(Worker.options(max_restarts=2), load_model)
    for _ in range(2):
        with pytest.raises(ActorDiedError, match=r"(?s)load_model.*no such model") as caught:
            ray.get(worker.count.remote())
    assert caught.value.actor_init_failed
    assert len(signals.values("attempt")) == 1


def test_a_failed_constructor_argument_kills_the_actor(spawn):
    worker = spawn(Worker, ray.remote(lambda: 1 / 0).remote())
    with pytest.raises(ActorDiedError, match="ZeroDivisionError"):
        ray.get(worker.count.remote(), timeout=30)


def test_kill_fails_running_queued_and_later_calls_and_skips_exit_handlers(spawn, signals, gone):
    worker = spawn(Worker.options(max_restarts=1), lambda: atexit.register(signals.send, "atexit"))
    running = worker.call.remote(lambda: (signals.send("pid", os.getpid()), signals.wait("never")))
    queued = worker.count.remote()
    pid = signals.wait("pid")
    ray.kill(worker)
    gone(pid)
    for ref in (running, queued, worker.count.remote()):
        with pytest.raises(ActorDiedError, match="kill") as caught:
            ray.get(ref, timeout=30)
        assert caught.value.actor_id == worker._actor_id.hex()
    assert signals.values("atexit") == []


def test_an_actor_can_be_killed_before_it_starts(spawn, signals):
    worker = spawn(Worker, ray.remote(lambda: signals.wait("go") and None).remote())
    ref = worker.count.remote()
    ray.kill(worker)
    signals.send("go")
    with pytest.raises(ActorDiedError):
        ray.get(ref, timeout=30)


def test_a_killed_actors_child_processes_go_too(spawn, gone):
    def start_child():
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid

    worker = spawn(Worker)
    child = ray.get(worker.call.remote(start_child))
    ray.kill(worker)
    gone(child)


@pytest.mark.parametrize("how", ["exit_actor", "__ray_terminate__"])
def test_an_orderly_exit_runs_exit_handlers_and_does_not_restart(spawn, signals, how):
    worker = spawn(Worker.options(max_restarts=1), lambda: atexit.register(signals.send, "atexit"))
    before = worker.count.remote()
    if how == "exit_actor":
        leaving = worker.call.remote(lambda: exit_actor())
    else:
        leaving = worker.__ray_terminate__.remote()
    after = worker.count.remote()
    assert ray.get(before) == 1
    for ref in (leaving, after):
        with pytest.raises(ActorDiedError):
            ray.get(ref, timeout=30)
    signals.wait("atexit")


def test_exit_actor_ends_an_async_actor(spawn, gone):
    @ray.remote
    class Leaver:
        async def pid(self):
            return os.getpid()

        async def leave(self):
            exit_actor()

    leaver = spawn(Leaver)
    pid = ray.get(leaver.pid.remote())
    with pytest.raises(ActorDiedError):
        ray.get(leaver.leave.remote(), timeout=30)
    gone(pid)


def test_an_actor_that_nothing_refers_to_runs_its_shutdown_hook(signals):
    @ray.remote
    class Plain:
        def __ray_shutdown__(self):
            signals.send("plain")

    @ray.remote
    class Looping:
        async def note_loop(self):
            self.loop = asyncio.get_running_loop()

        async def __ray_shutdown__(self):
            signals.send("same loop", asyncio.get_running_loop() is self.loop)

    plain, looping = Plain.remote(), Looping.remote()
    ray.get([plain.__ray_ready__.remote(), looping.note_loop.remote()])
    assert signals.values("plain") == []
    del plain, looping
    signals.wait("plain")
    assert signals.wait("same loop") == "True"


def test_exit_actor_is_refused_outside_an_actor():
    with pytest.raises(TypeError, match="inside an actor"):
        ray.get(ray.remote(lambda: exit_actor()).remote())


def test_a_restart_runs_the_constructor_again_up_to_max_restarts(spawn, signals):
    worker = spawn(Worker.options(max_restarts=1), ray.put(lambda: signals.send("started")))
    restarted = worker.call.options(max_task_retries=-1).remote
    assert ray.get(worker.count.remote()) == 1
    time.sleep(1.5)  # Ray frees objects once a second, and would have freed the argument by now.
    assert not ray.get(restarted(lambda: ray.get_runtime_context().was_current_actor_reconstructed))
    with pytest.raises(RayActorError):
        ray.get(worker.call.remote(signals.crash), timeout=30)
    assert ray.get(restarted(lambda: ray.get_runtime_context().was_current_actor_reconstructed))
    assert ray.get(worker.count.remote()) == 1
    with pytest.raises(RayActorError):
        ray.get(worker.call.remote(signals.crash), timeout=30)
    with pytest.raises(ActorDiedError):
        ray.get(restarted(int), timeout=30)
    assert len(signals.values("started")) == 2


def test_retried_calls_run_in_order_on_the_restarted_actor(spawn, signals, capabilities):
    def die_once():
        if signals.send("attempt") == 1:
            signals.wait("queued")
            signals.crash()
        return "survived"

    worker = spawn(Worker.options(max_restarts=1, max_task_retries=1))
    refs = [worker.call.remote(die_once), *(worker.count.remote() for _ in range(5))]
    signals.send("queued")
    outcome, *counts = ray.get(refs, timeout=40)
    assert outcome == "survived"
    assert (counts if capabilities.retries_keep_order else sorted(counts)) == [1, 2, 3, 4, 5]


def test_a_call_made_during_a_restart_waits_for_it(spawn, signals):
    def construct():
        if signals.send("started") == 2:
            signals.wait("go")

    worker = spawn(Worker.options(max_restarts=1), construct)
    with pytest.raises(RayActorError):
        ray.get(worker.call.remote(signals.crash), timeout=30)
    signals.wait("started", 2)
    ref = worker.count.remote()
    assert ray.wait([ref], timeout=0.1)[0] == []
    signals.send("go")
    assert ray.get(ref, timeout=30) == 1


def test_kill_can_allow_a_restart(spawn, gone):
    worker = spawn(Worker.options(max_restarts=-1, max_task_retries=-1))
    first = ray.get(worker.pid.remote())
    ray.kill(worker, no_restart=False)
    gone(first)
    assert ray.get(worker.pid.remote(), timeout=40) != first


def test_a_method_can_retry_its_exceptions(spawn, signals):
    def flaky():
        if signals.send("attempt") < 3:
            raise ConnectionError
        return "connected"

    retrying = spawn(Worker).call.options(retry_exceptions=[ConnectionError], max_task_retries=2)
    assert ray.get(retrying.remote(flaky)) == "connected"


def test_a_task_that_calls_a_dead_actor_fails_with_that_death(spawn, signals):
    worker = spawn(Worker)
    with pytest.raises(ActorDiedError, match="Worker"):
        ray.get(ray.remote(lambda: ray.get(worker.call.remote(signals.crash))).remote())
