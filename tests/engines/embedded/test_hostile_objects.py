"""Objects that crash, exit or raise while they are pickled, unpickled or collected."""

import os
import signal
import sys

import pytest

import sunglint as ray
from sunglint.exceptions import GetTimeoutError, RayActorError, RayError, WorkerCrashedError

FAULTS = ["raise", "exit", "crash"]


def hostile(stage, fault):
    """A class whose instances cause `fault` at `stage`, in any process."""

    def strike():
        if fault == "raise":
            raise ZeroDivisionError("hostile")
        if fault == "exit":
            sys.exit(7)
        os.kill(os.getpid(), signal.SIGKILL)

    class Hostile:
        def __reduce__(self):
            if stage == "pickle":
                strike()
            return (strike if stage == "unpickle" else type(self)), ()

        def __del__(self):
            if stage == "collect":
                strike()

    return Hostile


@pytest.fixture(scope="module", autouse=True)
def _one_session():
    ray.shutdown()
    with ray.init(num_cpus=2):
        yield


@pytest.fixture(params=["task", "method"])
def call(request):
    """Calls a function remotely. Afterwards, the session must work and hold nothing."""

    @ray.remote
    class Actor:
        def call(self, function, *args):
            return function(*args)

    task = ray.remote(max_retries=0)(lambda function, *args: function(*args))
    yield task.remote if request.param == "task" else Actor.remote().call.remote
    healthy = ray.remote(num_cpus=2)(lambda: "healthy")
    assert ray.get(healthy.remote(), timeout=20) == "healthy"


def assert_fails(ref, fault):
    with pytest.raises(RayError) as caught:
        ray.get(ref, timeout=20)
    assert not isinstance(caught.value, GetTimeoutError | SystemExit)
    if fault == "raise":
        caught.match("hostile")
    if fault == "crash":
        assert isinstance(caught.value, WorkerCrashedError | RayActorError)


@pytest.mark.parametrize(("fault", "error"), [("raise", Exception), ("exit", SystemExit)])
def test_an_argument_that_fails_to_pickle_raises_at_the_call(call, fault, error):
    for send in (lambda value: call(id, value), ray.put):
        with pytest.raises(error, match=r"hostile|7"):
            send([ray.put(1), hostile("pickle", fault)()])
    assert ray.get(call(str, "next"), timeout=20) == "next"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("by_ref", [False, True], ids=["by value", "by ref"])
def test_an_argument_that_fails_to_unpickle_fails_its_call(call, fault, by_ref):
    value = hostile("unpickle", fault)()
    assert_fails(call(id, ray.put(value) if by_ref else value), fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_result_that_fails_to_pickle_fails_its_call(call, fault):
    assert_fails(call(hostile("pickle", fault)), fault)


@pytest.mark.parametrize(("fault", "error"), [("raise", Exception), ("exit", SystemExit)])
def test_a_result_that_fails_to_unpickle_raises_for_its_reader_alone(call, fault, error):
    bad, good = call(hostile("unpickle", fault)), call(str, "good")
    future = bad.future()
    with pytest.raises(error, match=r"hostile|7"):
        ray.get(bad, timeout=20)
    assert future.exception(20) is not None
    assert [ray.get(good, timeout=20), call(str, "later").future().result(20)] == ["good", "later"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_function_or_class_that_fails_to_unpickle_fails_its_calls(fault):
    value = hostile("unpickle", fault)()

    @ray.remote
    class Actor:
        held = value

    function = ray.remote(max_retries=1)(lambda: value)
    for ref in (function.remote(), function.remote(), Actor.remote().__ray_ready__.remote()):
        assert_fails(ref, fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_object_that_fails_when_collected_never_hangs_its_call(call, fault):
    kind = hostile("collect", fault)
    ref = call(lambda: kind() and "done")
    if fault == "crash":
        assert_fails(ref, fault)
    else:
        assert ray.get(ref, timeout=20) == "done"


@pytest.mark.parametrize("stage", ["pickle", "unpickle"])
@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_an_exception_with_a_hostile_field_keeps_its_type(call, stage, fault):
    kind = hostile(stage, fault)

    def fail():
        error = KeyError("plain", kind())
        error.good, error.bad = 1, kind()
        raise error

    with pytest.raises(KeyError, match="plain") as caught:
        ray.get(call(fail), timeout=20)
    assert caught.value.good == 1


def test_an_exception_that_cannot_be_printed_keeps_its_type(call):
    class Unprintable(Exception):
        def __str__(self):
            raise ZeroDivisionError

        __repr__ = __str__

    def fail():
        raise Unprintable

    with pytest.raises(Unprintable, match="Unprintable"):
        ray.get(call(fail), timeout=20)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, GeneratorExit, BaseException])
def test_a_base_exception_fails_its_call_and_can_be_caught_as_a_ray_error(call, kind):
    def fail():
        raise kind

    assert_fails(call(fail), "other")


def test_an_object_may_use_the_engine_while_it_is_pickled_unpickled_or_collected(call):
    class Reentrant:
        def __reduce__(self):
            return (lambda ref: ray.get(ref) + ray.get(ray.put(1))), (ray.put(1),)

        def __del__(self):
            ray.put("from a finaliser")

    assert ray.get(call(lambda value: value, Reentrant()), timeout=20) == 2
    assert ray.get(call(Reentrant), timeout=20) == 2
    assert call(Reentrant).future().result(20) == 2


def test_finalisers_that_make_remote_calls_may_run_at_any_allocation(run):
    lines = run("""
        import faulthandler, gc
        faulthandler.dump_traceback_later(30, exit=True)
        ray.init(num_cpus=2)
        echo = ray.remote(lambda value: value)

        class Cycle:
            def __init__(self):
                self.me, self.ref = self, echo.remote(0)

            def __del__(self):
                if ray.is_initialized():
                    echo.remote(self.ref)

        for i in range(500):
            gc.set_threshold(1 + i % 23, 1, 50)
            Cycle()
            assert ray.get(echo.remote(i)) == i
        print("done")
    """)
    assert lines == ["done"]
