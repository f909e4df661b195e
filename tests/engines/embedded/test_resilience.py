"""Mistakes and floods that must cost neither the session nor a timeout."""

import sys
import threading
import time

import pytest

import sunglint as ray
from sunglint.core import session as core_session
from sunglint.exceptions import ActorDiedError, GetTimeoutError
from sunglint.history.events import LibraryEvent
from sunglint.util import state
from sunglint.util.scheduling_strategies import PlacementGroupSchedulingStrategy

MISTAKES = {
    "namespace": lambda: ray.get_actor("x", namespace=7),
    "name": lambda: ray.util.get_placement_group(7),
    "bundle_index": lambda: ray.remote(
        num_cpus=0.1,
        scheduling_strategy=PlacementGroupSchedulingStrategy(
            ray.util.placement_group([{"CPU": 0.1}] * 2), True
        ),
    )(lambda: 1).remote(),
}


@pytest.mark.parametrize("in_task", [False, True])
@pytest.mark.parametrize("argument", MISTAKES)
def test_an_argument_of_the_wrong_type_is_named_and_the_session_goes_on(session, argument, in_task):
    mistake = MISTAKES[argument]
    with pytest.raises((TypeError, ValueError), match=argument):
        ray.get(ray.remote(mistake).remote(), timeout=30) if in_task else mistake()
    assert ray.get(ray.remote(lambda: 1).remote(), timeout=30) == 1


def test_a_failure_passes_down_a_long_chain_of_actors(session):
    @ray.remote
    class Stage:
        def __init__(self, earlier):
            pass

        def result(self):
            return 1

    ref = ray.remote(lambda: 1 / 0).remote()
    for _ in range(600):
        ref = Stage.remote(ref).result.remote()
    with pytest.raises(ActorDiedError, match="division by zero"):
        ray.get(ref, timeout=60)


def test_get_times_out_while_output_arrives_faster_than_it_is_shown(session, monkeypatch):
    timed_out, gave_up = threading.Event(), time.monotonic() + 10

    class SlowTerminal:
        def write(self, text):
            if time.monotonic() < gave_up:
                timed_out.wait(0.02)

        def flush(self):
            pass

    @ray.remote
    def chatter():
        while True:
            print("x" * 8000)
            time.sleep(0.002)

    monkeypatch.setattr(sys, "stdout", SlowTerminal())
    ref = chatter.remote()
    with pytest.raises(GetTimeoutError):
        ray.get(ref, timeout=1)
    timed_out.set()
    assert time.monotonic() < gave_up, "get returned only once the flood had passed"
    ray.shutdown()


def test_a_thread_left_waiting_does_not_stop_later_tasks_lending_their_cpu(start):
    start(num_cpus=1)

    @ray.remote
    def leave_a_waiter():
        never = ray.remote(num_cpus=0)(lambda: time.sleep(3600)).remote()
        threading.Thread(target=ray.get, args=(never,), daemon=True).start()
        ray.wait([never], timeout=0.2)

    child = ray.remote(lambda: 1)
    ray.get(leave_a_waiter.remote())
    assert ray.get(ray.remote(lambda: ray.get(child.remote())).remote(), timeout=10) == 1


def test_actors_that_restart_without_limit_and_cannot_start_leave_the_node_answering(run):
    lines = run("""
        import resource, psutil
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        ray.init(num_cpus=1)
        Actor = ray.remote(max_restarts=-1)(type("Actor", (), {}))
        actors = [Actor.remote() for _ in range(16)]
        try:
            print(ray.get(actors[0].__ray_ready__.remote(), timeout=10))
        except TimeoutError:
            psutil.Process().children()[0].kill()
    """)
    assert lines == ["True"]


def test_an_event_with_text_that_is_not_utf8_is_stored(session):
    event = LibraryEvent("test.note", "subject", 0, time.time(), {"file": "caf\udce9.csv"})
    core_session.engine().record([event])
    assert [row["fields"] for row in state.list_events()] == [{"file": "caf\\udce9.csv"}]
