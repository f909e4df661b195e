"""Calls from Python, and composition."""

import asyncio
import os
import re
import threading

import pytest

import sunglint
from sunglint import serve
from sunglint.exceptions import RayTaskError
from sunglint.serve.exceptions import RayServeException, RequestCancelledError

light = serve.deployment(ray_actor_options={"num_cpus": 0})
pytestmark = pytest.mark.usefixtures("no_serve_yet")


def run(application, **options):
    return serve.run(application, route_prefix=None, **options)


@pytest.fixture
def adder():
    @light
    class Adder:
        def __init__(self, amount=1):
            self.amount = amount

        def __call__(self, x, times=1):
            return x + self.amount * times

        async def fail(self, error):
            raise error

        def fail_in_thread(self, error):
            raise error

        def lock(self):
            return threading.Lock()

        def count(self):
            yield 1

    return Adder


def test_a_response_can_be_waited_for_awaited_and_passed_on(adder):
    handle = run(adder.bind())

    async def gather():
        return await asyncio.gather(*(handle.remote(x) for x in range(50)))

    assert asyncio.run(gather()) == list(range(1, 51))
    first = handle.remote(1)
    assert handle.remote(first, times=handle.remote(first)).result() == 5
    assert handle.options(method_name="__call__").remote(sunglint.put(7)).result() == 8
    assert first.result() == 2
    with pytest.raises(TypeError, match="not inside a list"):
        handle.remote([first])


def test_a_name_that_is_not_valid_unicode_is_refused_at_the_call(adder):
    handle, name = run(adder.bind()), "\ud800"
    for call in (
        lambda: handle.options(method_name=name),
        lambda: getattr(handle, name),
        lambda: handle.remote(**{name: sunglint.put(1)}),
    ):
        with pytest.raises(ValueError, match="must be valid Unicode"):
            call()


def test_an_error_keeps_its_type_and_reaches_the_calls_that_waited_for_it(adder):
    handle = run(adder.bind())
    failed = handle.fail.remote(KeyError("gone"))
    for response in (failed, handle.remote(failed)):
        with pytest.raises(KeyError, match=r"Adder\.fail") as caught:
            response.result()
        assert isinstance(caught.value, RayTaskError)
    for response, error, message in [
        (handle.fial.remote(), AttributeError, "Did you mean 'fail'"),
        (handle.lock.remote(), TypeError, "cannot pickle"),
        (handle.count.remote(), TypeError, "stream=True"),
        (handle.fail.remote(SystemExit(3)), RayTaskError, "SystemExit"),
        (handle.fail_in_thread.remote(StopIteration()), RuntimeError, "StopIteration"),
    ]:
        with pytest.raises(error, match=message):
            response.result()
    with pytest.raises(ValueError, match="does not support '_by_reference'"):
        handle.options(_by_reference=False)
    assert handle.remote(1).result() == 2


def test_bound_applications_arrive_as_handles_that_a_constructor_can_call(adder):
    @light
    class Chain:
        async def __init__(self, steps, *, last):
            self.steps = [*steps["inner"], last]
            self.start = await last.remote(0)

        async def __call__(self):
            value = self.start
            for step in self.steps:
                value = step.remote(value)
            own = serve.get_deployment_handle("Adder")
            return await value, [step.deployment_name for step in self.steps], await own.remote(0)

    ten = adder.bind(10)
    handle = run(Chain.bind({"inner": [ten, adder.bind(100)]}, last=ten))
    assert handle.remote().result() == (130, ["Adder", "Adder_1", "Adder"], 10)


def test_a_handle_can_be_looked_up_and_sent_to_a_task(adder):
    run(adder.bind(), name="sums")
    call = sunglint.remote(lambda handle: handle.remote(1).result())
    handles = [serve.get_app_handle("sums"), serve.get_deployment_handle("Adder", "sums")]
    assert sunglint.get([call.remote(handle) for handle in handles]) == [2, 2]
    with pytest.raises(RayServeException, match="Did you mean 'sums'"):
        serve.get_app_handle("sum")
    with pytest.raises(KeyError, match="Did you mean 'Adder'"):
        serve.get_deployment_handle("adder", "sums")


def test_cancelling_drops_a_waiting_call_and_interrupts_a_running_one(gate):
    held = gate()

    @light
    async def slow(name):
        await (held.enter if name == "running" else held.note).remote(name)
        return name

    handle = run(slow.options(max_ongoing_requests=1).bind())
    running, waiting = handle.remote("running"), handle.remote("waiting")
    sunglint.get(held.until.remote(1))
    with pytest.raises(TimeoutError, match="no result within"):
        running.result(timeout_s=0.01)
    for response in (waiting, running):
        response.cancel()
        assert response.cancelled()
        with pytest.raises(RequestCancelledError):
            response.result()
    assert handle.remote("next").result() == "next"
    assert sunglint.get(held.until.remote(2)) == ["running", "next"]


def test_a_cancelled_sync_call_keeps_its_slot_until_its_thread_ends(gate):
    held = gate()

    @light
    class Worker:
        busy = False

        def slow(self):
            self.busy = True
            sunglint.get(held.enter.remote())
            self.busy = False

        async def is_busy(self):
            return self.busy

    handle = run(Worker.options(max_ongoing_requests=1).bind())
    slow = handle.slow.remote()
    sunglint.get(held.until.remote(1))
    slow.cancel()
    after = handle.is_busy.remote()
    with pytest.raises(TimeoutError):
        after.result(timeout_s=0.2)
    held.open.remote()
    assert after.result() is False


def test_replicas_get_their_user_config_and_environment_and_share_the_calls():
    @serve.deployment(num_replicas=2, user_config={"k": 3})
    class Model:
        def reconfigure(self, config):
            self.config = config

        def __call__(self):
            return os.getpid(), (self.config["k"], os.environ["MINE"])

    options = {"runtime_env": {"env_vars": {"MINE": "yes"}}}
    handle, seen = run(Model.options(ray_actor_options=options).bind()), {}
    while len(seen) < 2:
        seen.update([handle.remote().result()])
    assert list(seen.values()) == [(3, "yes")] * 2


def test_a_task_that_exits_does_not_end_its_replicas_loop():
    @light
    class Quitter:
        async def __call__(self):
            async def leave():
                raise SystemExit(3)

            await asyncio.create_task(leave())

        def ping(self):
            return "pong"

    handle = run(Quitter.bind())
    with pytest.raises(RayTaskError, match="SystemExit"):
        handle.remote().result(timeout_s=30)
    assert handle.ping.remote().result(timeout_s=30) == "pong"


def test_a_sync_methods_traceback_starts_in_the_method(adder):
    with pytest.raises(KeyError) as caught:
        run(adder.bind()).fail_in_thread.remote(KeyError()).result()
    assert re.findall(r", in (\w+)", caught.value.traceback_str) == ["fail_in_thread"]


def test_a_blocking_run_returns_when_serve_is_shut_down_from_elsewhere(adder, eventually):
    def deployed():
        application = serve.status().applications.get("default")
        return application is not None and application.status == "RUNNING"

    running = threading.Thread(target=lambda: run(adder.bind(), blocking=True), daemon=True)
    running.start()
    eventually(deployed)
    serve.shutdown()
    running.join(30)
    assert not running.is_alive()
