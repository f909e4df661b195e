"""A driver on Ray: its history, its output, its end, and its life beside plain Ray code."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
from collections import Counter

import pytest

import sunglint as ray
from sunglint.core import session
from sunglint.engines.ray import reports, scope
from sunglint.engines.ray.known_headers import PUBLISH_AFTER
from sunglint.exceptions import RayError, TaskCancelledError
from sunglint.history.events import LibraryEvent
from sunglint.util import state

pytestmark = [pytest.mark.ray, pytest.mark.parametrize("engine", ["ray"], indirect=True)]


@ray.remote
def call(function, *args):
    return function(*args)


def attempts(name):
    rows = state.list_tasks(filters=[("name", "=", name)], detail=True, limit=10_000)
    return sorted(rows, key=lambda row: row.attempt_number)


def outcomes(name):
    return [(row.state, row.error_type) for row in attempts(name)]


@pytest.fixture
def driver(engine, ray_address, tmp_path):
    """`driver(program)` runs a program with RAY_ADDRESS set and a history of its own."""
    variables = os.environ | {"RAY_ADDRESS": ray_address, "SUNGLINT_HOME": str(tmp_path)}

    def python(*arguments, status=0):
        ended = subprocess.run(
            [sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=100
        )
        assert ended.returncode == status, ended.stderr
        return ended

    def driver(program, status=0):
        return python("-c", textwrap.dedent(program), status=status)

    driver.list = lambda kind: json.loads(
        python("-m", "sunglint", "list", kind, "--detail", "--format", "json").stdout
    )
    return driver


def test_every_task_is_counted_and_the_failures_are_found(shared_session):
    divide = ray.remote(name="many")(lambda i: 1 / (i % 500))
    refs = [divide.remote(i) for i in range(1500)]
    ray.wait(refs, num_returns=len(refs))
    rows = attempts("many")
    assert {row.task_id for row in rows} == {ref.task_id().hex() for ref in refs}
    failed = [row for row in rows if row.state != "FINISHED"]
    assert [row.error_type for row in failed] == ["TASK_EXECUTION_EXCEPTION"] * 3
    assert all("ZeroDivisionError" in row.error_message for row in failed)


@pytest.mark.parametrize("is_async", [False, True])
def test_busy_methods_keep_their_own_options_even_under_one_name(shared_session, is_async):
    class Busy:
        def pair(self, first, second=None):
            return first, second

        def other(self):
            return "other"

        if is_async:

            async def rest(self):
                pass

    actor, name = ray.remote(Busy).remote(), f"busy {is_async}"
    split, other = actor.pair.options(name=name, num_returns=2), actor.other.options(name=name)
    count, one = PUBLISH_AFTER + 10, ray.put(1)
    rounds = [
        [*split.remote(i, second=one), other.remote(), actor.pair.remote(i)] for i in range(count)
    ]
    assert [ray.get(refs) for refs in rounds] == [[i, 1, "other", (i, None)] for i in range(count)]
    functions = Counter((row.func_or_class_name, row.state) for row in attempts(name))
    assert functions == {("Busy.pair", "FINISHED"): count, ("Busy.other", "FINISHED"): count}
    ray.kill(actor)


def test_joining_where_nothing_listens_names_the_address(engine):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {address}: nothing"):
            ray.init(address)
    assert not ray.is_initialized()


def test_a_task_has_its_parent_worker_and_log(shared_session, eventually):
    def child():
        print("from the child")
        return os.getpid(), ray.get_runtime_context().get_worker_id()

    parent = call.remote(lambda: ray.get(call.options(name="child").remote(child)))
    pid, worker_id = ray.get(parent)
    [row] = eventually(lambda: [row for row in attempts("child") if row.parent_task_id])
    assert (row.state, row.parent_task_id) == ("FINISHED", parent.task_id().hex())
    assert row.func_or_class_name == "call"
    assert (row.worker_pid, row.worker_id) == (pid, worker_id)
    eventually(lambda: "from the child\n" in "".join(state.get_log(pid=pid)))


def test_an_actor_that_records_no_calls_still_has_its_pid_and_node(shared_session, eventually):
    @ray.remote(enable_task_events=False)
    class Unrecorded:
        def whereabouts(self):
            return os.getpid(), ray.get_runtime_context().get_node_id()

    actor = Unrecorded.remote()
    expected = ray.get(actor.whereabouts.remote())
    its = [("class_name", "=", "Unrecorded")]
    [row] = eventually(lambda: [row for row in state.list_actors(filters=its) if row.pid])
    assert (row.pid, row.node_id) == expected
    ray.kill(actor)


def test_each_attempt_ends_with_its_own_reason(shared_session, tmp_path, eventually):
    def troubled():
        with open(tmp_path / "attempts", "a") as file:
            attempt = file.tell()
            file.write("x")
        if attempt == 0:
            os.kill(os.getpid(), 9)
        return 1 / (attempt - 1)

    ray.get(call.options(name="troubled", retry_exceptions=True).remote(troubled))
    never = call.options(name="cancelled").remote(int, call.remote(time.sleep, 1))
    ray.cancel(never)
    with pytest.raises(RayError):
        ray.get([call.options(name="huge", num_cpus=64).remote(int)])
    assert outcomes("troubled") == [
        ("FAILED", "WORKER_DIED"),
        ("FAILED", "TASK_EXECUTION_EXCEPTION"),
        ("FINISHED", None),
    ]
    assert outcomes("huge") == [("FAILED", "TASK_UNSCHEDULABLE_ERROR")]
    eventually(lambda: outcomes("cancelled") == [("FAILED", "TASK_CANCELLED")])


def test_a_cancellation_takes_its_turn_with_replies_on_rays_own_thread(shared_session, monkeypatch):
    import ray as real_ray

    threads, cancel = [], real_ray.cancel

    def note_thread(*_):
        threads.append(threading.get_ident())

    monkeypatch.setattr(real_ray, "cancel", lambda *a, **k: note_thread() or cancel(*a, **k))
    ref = ray.remote(lambda: threading.Event().wait()).remote()
    reply = ref.raw.future()
    reply.add_done_callback(note_thread)
    ray.cancel(ref, force=True)
    with pytest.raises(RayError):
        ref.future().result()
    cancelling, replying = threads
    assert cancelling == replying != threading.get_ident()


def test_a_turn_on_rays_thread_comes_though_its_caller_has_dropped_the_ref(shared_session):
    def wait_for_a_turn():
        from sunglint.engines.ray import internals

        kept, dropped, called = ray.put(None), threading.Event(), threading.Event()
        internals.when_ready(kept.raw, dropped.wait)
        internals.when_ready(ray.put(None).raw, called.set)
        dropped.set()
        return called.wait(60)

    assert ray.get(call.options(max_retries=0).remote(wait_for_a_turn))


def test_an_actor_that_ends_in_good_order_delivers_its_last_records(shared_session, eventually):
    @ray.remote
    class Brief:
        def __ray_shutdown__(self):
            session.engine().record([LibraryEvent("test.farewell", "brief", 0, time.time(), {})])

    ray.get(Brief.remote().__ray_ready__.remote())
    eventually(lambda: state.list_events(filters=[("kind", "=", "test.farewell")]))


def test_calls_cancelled_at_once_do_no_harm_when_their_argument_arrives(shared_session, tmp_path):
    def until_released():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    argument = call.remote(until_released)
    refs = []
    for _ in range(300):
        refs.append(call.remote(str, argument))
        ray.cancel(refs[-1])
    (tmp_path / "go").touch()
    assert ray.get(call.remote(str, argument)) == "None"
    for ref in refs:
        with pytest.raises(TaskCancelledError):
            ray.get(ref)


def test_a_task_starved_by_actors_says_who_holds_what(shared_session, capfd, eventually):
    hog = ray.remote(num_cpus=4)(type("Hog", (), {})).remote()
    ray.get(hog.__ray_ready__.remote())
    ref = call.options(name="starved").remote(int)
    warning = "starved needs 1 CPU, and actors hold the rest: 1 of Hog with 4 CPUs each."
    eventually(lambda: warning in capfd.readouterr().err)
    assert outcomes("starved") == [("PENDING_NODE_ASSIGNMENT", None)]
    ray.kill(hog)
    assert ray.get(ref) == 0
    [row] = state.list_actors(filters=[("class_name", "=", "Hog")], detail=True)
    assert (row.state, "ray.kill" in str(row.death_cause)) == ("DEAD", True)


def test_the_last_reports_of_two_actors_are_calls_with_different_ids(
    shared_session, tmp_path, eventually
):
    @ray.remote
    class Leaver:
        def __ray_shutdown__(self):
            reporter = scope.current().reporter
            flush = reporter.flush

            def note_the_id_of_a_call_and_flush():
                empty = reports.encode(reports.Batch(reporter._sender, reporter._ip))
                posted = reporter._find_relay().post.remote(empty)
                (tmp_path / f"left-{os.getpid()}-{posted.task_id().hex()}").touch()
                flush()

            reporter.flush = note_the_id_of_a_call_and_flush

    for count in (1, 2):  # In turn, because two calls with one id can crash the relay.
        leaver = Leaver.remote()
        ray.get(leaver.__ray_ready__.remote())
        del leaver
        eventually(lambda count=count: len(list(tmp_path.glob("left-*"))) == count)
    assert len({path.name.split("-")[-1] for path in tmp_path.glob("left-*")}) == 2


def test_a_removed_group_is_no_unhandled_error(driver):
    ended = driver("""
        import sunglint as ray, sunglint.util.state
        group = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
        assert group.wait()
        pending = ray.util.placement_group([{"CPU": 1}])
        pending.ready()
        ray.util.remove_placement_group(pending)
        assert not pending.wait()
        ray.util.state.list_placement_groups()
    """)
    assert "Unhandled" not in ended.stderr


def test_a_job_that_ends_shows_its_output_and_leaves_nothing_open(driver):
    ended = driver("""
        import threading, time, sunglint as ray, sunglint.util.state
        sleeping = ray.remote(name="sleeper")(time.sleep).remote(600)

        def wait_for_ever():
            try:
                ray.get(sleeping)
            except ray.exceptions.RaySystemError as error:
                print("woken:", error)

        waiter = threading.Thread(target=wait_for_ever)
        waiter.start()
        say = ray.remote(name="say")(lambda: print("the same line"))
        ray.remote(name="fail")(lambda: {}["unread"]).remote()
        while len(ray.util.state.list_tasks(filters=[("state", "=", "FAILED")])) == 0:
            pass
        ray.get([say.remote() for _ in range(3)])
        ray.shutdown()
        waiter.join()
    """)
    assert ended.stdout.count(") the same line\n") == 3
    assert "woken: The session has ended" in ended.stdout
    rows = sorted((row["name"], row["state"], row["error_type"]) for row in driver.list("tasks"))
    assert re.search(r"(?s)Unhandled error.*KeyError: 'unread'", ended.stderr)
    assert rows == [
        ("fail", "FAILED", "TASK_EXECUTION_EXCEPTION"),
        *[("say", "FINISHED", None)] * 3,
        ("sleeper", "FAILED", "JOB_ENDED"),
    ]
    assert [job["status"] for job in driver.list("jobs")] == ["SUCCEEDED"]


def test_sunglint_joins_a_program_that_is_on_ray_already_and_leaves_it_so(driver):
    ended = driver(
        """
        import os, ray, sunglint
        ray.init()
        sunglint.init(runtime_env={"env_vars": {"FROM": "sunglint"}})
        print(sunglint.get(sunglint.remote(lambda: os.environ["FROM"]).remote()))
        sunglint.shutdown()

        @ray.remote
        def plain():
            job_id = sunglint.remote(lambda: ray.get_runtime_context().get_job_id())
            return sunglint.get(job_id.remote())

        print(ray.get(plain.remote()) == ray.get_runtime_context().get_job_id())
        sunglint.init()
        raise KeyError("the end")
        """,
        status=1,
    )
    assert ended.stdout.split() == ["sunglint", "True"]
    [job] = driver.list("jobs")
    assert (job["status"], job["message"]) == ("FAILED", "Its driver raised KeyError.")


def test_a_detached_actor_serves_and_reports_to_a_later_job(driver, shared_session):
    driver("""
        import sunglint as ray
        ray.init(namespace="lasting")

        @ray.remote(name="keeper", lifetime="detached")
        class Keeper:
            def work(self):
                group = ray.util.placement_group([{"CPU": 1}])
                ray.get([group.ready(), self.helper.remote()])
                ray.util.remove_placement_group(group)
                return "worked"

            helper = ray.remote(name="keeper's task")(lambda: 0)

        ray.get(Keeper.remote().work.remote())
    """)
    keeper = ray.get_actor("keeper", "lasting")
    try:
        assert ray.get(keeper.work.remote(), timeout=60) == "worked"
        assert outcomes("Keeper.work") == outcomes("keeper's task") == [("FINISHED", None)]
    finally:
        ray.kill(keeper)


def test_a_workers_metrics_reach_the_drivers_endpoint(engine, ray_address, eventually):
    def count():
        from sunglint.util import metrics

        metrics.Counter("widgets_made").inc(3)

    def value(series):
        with urllib.request.urlopen(context.metrics_url, timeout=10) as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if all(x in line for x in series))

    with ray.init(ray_address, metrics_export_port=0) as context:
        ray.get(call.remote(count))
        eventually(lambda: value(["ray_widgets_made_total{"]) == 3)
        eventually(lambda: value(["ray_tasks{", 'State="FINISHED"']) == 1)


def test_a_task_whose_worker_is_told_to_stop_is_not_blamed_for_it(shared_session, tmp_path):
    def stopped_once(mark=tmp_path / "stopped"):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    ray.get(call.options(name="stopped").remote(stopped_once), timeout=60)
    assert outcomes("stopped") == [("FAILED", "WORKER_DIED"), ("FINISHED", None)]
    assert "SIGTERM" in attempts("stopped")[0].error_message
