"""Remote functions: arguments, results, nesting and retries."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sunglint as ray
from sunglint.exceptions import WorkerCrashedError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def echo(*args, **kwargs):
    return args, kwargs


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
def add(a, b):
    return a + b


def test_a_task_runs_in_another_process_and_returns_a_ref():
    ref = call.remote(lambda: os.getpid())
    assert isinstance(ref, ray.ObjectRef)
    assert ray.get(ref) != os.getpid()


def test_arguments_arrive_as_they_were_given():
    args = (None, True, 2**80, -0.5, "é\ud800", b"\0", (1, [2]), {1: {2}}, bytearray(b"x"))
    kwargs = {"self": 1, "args": 2, "kwargs": 3, "function": 4, "name": 5}
    assert repr(ray.get(echo.remote(*args, **kwargs))) == repr((args, kwargs))


def test_a_value_keeps_its_types_and_its_sharing_on_every_way():
    @ray.remote
    def twice(value):
        yield from (value, value)

    shared, cycle = [1], []
    cycle.append(cycle)
    for value in (bytearray(b"x"), {"a": [bytearray(b"x")]}, cycle, [shared, shared]):
        refs = [
            ray.put(value),
            call.remote(lambda same: same, value),
            *call.options(num_returns=2).remote(lambda same: [same, same], value),
            *twice.remote(value=value),
        ]
        arrived = ray.get(refs)
        assert repr(arrived) == repr([value] * 6)
    assert all(first is second for first, second in arrived)


def test_arguments_are_captured_when_the_call_is_made(signals):
    blocker = call.remote(signals.wait, "go")
    items = [1]
    ref = echo.remote(items, blocker)
    items.append(2)
    signals.send("go")
    assert ray.get(ref)[0][0] == [1]


def test_top_level_refs_are_resolved_and_nested_ones_are_not():
    ref = ray.put(7)
    args, kwargs = ray.get(echo.remote(ref, [ref], add.remote(1, 2), key=ref, nested={"a": ref}))
    assert args == (7, [ref], 3)
    assert kwargs == {"key": 7, "nested": {"a": ref}}
    assert ray.get(args[1][0]) == 7


def test_one_ref_can_be_passed_twice():
    ref = add.remote(1, 2)
    assert ray.get(add.remote(ref, ref)) == 6


def test_a_long_chain_of_dependent_tasks_finishes():
    ref = ray.put(0)
    for _ in range(300):
        ref = add.remote(ref, 1)
    assert ray.get(ref) == 300


def test_a_task_can_depend_on_many_others():
    refs = [add.remote(i, 0) for i in range(500)]
    assert ray.get(call.remote(lambda *values: list(values), *refs)) == list(range(500))


def test_a_task_that_waits_for_its_argument_holds_no_cpu(signals):
    blocker = call.options(num_cpus=0).remote(signals.wait, "go")
    waiting = echo.options(num_cpus=4).remote(blocker)
    assert ray.get(add.options(num_cpus=4).remote(1, 1), timeout=30) == 2
    signals.send("go", "now")
    assert ray.get(waiting) == (("now",), {})


def test_num_returns_splits_the_result():
    first, second = call.options(num_returns=2).remote(lambda: ("a", "b"))
    assert ray.get([second, first]) == ["b", "a"]


def test_num_returns_of_zero_runs_the_task_and_gives_no_ref(signals):
    assert call.options(num_returns=0).remote(lambda: signals.send("ran") and None) is None
    signals.wait("ran")


@pytest.mark.parametrize("result", [(1, 2, 3), (1,)])
def test_the_wrong_number_of_return_values_fails_every_ref(result):
    for ref in call.options(num_returns=2).remote(lambda: result):
        with pytest.raises(ValueError, match="2"):
            ray.get(ref)


def test_a_task_that_returns_a_ref_gives_a_ref():
    inner = ray.get(call.remote(lambda: add.remote(1, 2)))
    assert isinstance(inner, ray.ObjectRef)
    assert ray.get(inner) == 3


def test_a_resolved_argument_that_is_itself_a_ref_stays_a_ref():
    outer = call.remote(lambda: add.remote(1, 2))
    assert ray.get(call.remote(lambda value: isinstance(value, ray.ObjectRef), outer))


def test_a_function_can_call_itself():
    @ray.remote
    def depth(n):
        return 0 if n == 0 else 1 + ray.get(depth.remote(n - 1))

    assert ray.get(depth.remote(3)) == 3


@pytest.mark.parametrize("block", [lambda ref: ref, lambda ref: ray.wait([ref])[0][0]])
def test_a_blocked_task_lends_its_cpus_to_its_child(block):
    @ray.remote(num_cpus=4)
    def parent():
        return ray.get(block(add.options(num_cpus=4).remote(1, 2)))

    assert ray.get(parent.remote(), timeout=30) == 3


def test_a_closure_can_hold_a_ref():
    def make():
        ref = ray.put("held")
        return ray.remote(lambda: ray.get(ref))

    assert ray.get(make().remote()) == "held"


def test_a_function_defined_again_runs_its_new_body():
    def define(value):
        @ray.remote
        def same_name():
            return value

        return same_name

    old, new = define("old"), define("new")
    assert ray.get([old.remote(), new.remote(), old.remote()]) == ["old", "new", "old"]


def test_a_partial_and_a_builtin_can_be_remote():
    assert ray.get(ray.remote(functools.partial(pow, 2)).remote(5)) == 32
    assert ray.get(ray.remote(len).remote("abc")) == 3


def test_an_instance_of_a_local_class_comes_back_as_that_class():
    class Point:
        x = 0

    def move(point):
        point.x += 1
        return point

    moved = ray.get(call.remote(move, Point()))
    assert (type(moved), moved.x) == (Point, 1)


def test_threads_can_submit_and_get_at_once():
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda i: ray.get(add.remote(ray.put(i), 1)), range(200))
        assert list(results) == list(range(1, 201))


def test_a_thread_inside_a_task_can_make_remote_calls():
    def fan_out():
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda i: ray.get(add.remote(i, 1)), range(4)))

    assert ray.get(call.remote(fan_out), timeout=30) == [1, 2, 3, 4]


def test_a_task_runs_on_the_main_thread():
    assert ray.get(call.remote(lambda: threading.current_thread() is threading.main_thread()))


def test_a_task_runs_even_if_its_ref_is_dropped(signals):
    blocker = call.remote(signals.wait, "go")
    call.remote(lambda _: signals.send("ran"), blocker)
    del blocker
    signals.send("go")
    signals.wait("ran")


def test_a_short_task_is_not_held_up_behind_a_long_one(signals):
    ray.get([add.remote(i, i) for i in range(300)])
    run = ray.remote(lambda wait: signals.wait("go") if wait else "short")
    ray.get([run.remote(False) for _ in range(300)])
    long = run.remote(True)
    assert ray.get([run.remote(False) for _ in range(100)], timeout=30) == ["short"] * 100
    signals.send("go")
    ray.get(long)


def test_a_finished_result_is_not_held_back_by_the_next_task(signals):
    run = ray.remote(num_cpus=4)(lambda wait: signals.wait("go") if wait else "short")
    ray.get([run.remote(False) for _ in range(300)])
    shorts = [run.remote(False) for _ in range(20)]
    long = run.remote(True)
    assert ray.get(shorts, timeout=30) == ["short"] * 20
    signals.send("go")
    ray.get(long)


def test_max_calls_retires_the_worker(gone):
    pid = ray.remote(max_calls=1)(lambda: os.getpid())
    first, second = ray.get([pid.remote(), pid.remote()])
    assert first != second
    gone(first)


def test_a_task_is_retried_when_its_worker_dies(signals):
    def die_once(value):
        if signals.send("attempt") == 1:
            signals.crash()
        return value

    assert ray.get(call.remote(die_once, ray.put("x" * 200_000))) == "x" * 200_000
    assert len(signals.values("attempt")) == 2


@pytest.mark.parametrize("retries", [0, 1])
def test_a_task_that_always_dies_runs_once_and_then_max_retries_times(signals, retries):
    @ray.remote(max_retries=retries)
    def doomed():
        signals.send("attempt")
        os._exit(3)

    with pytest.raises(WorkerCrashedError, match="doomed"):
        ray.get(doomed.remote())
    assert len(signals.values("attempt")) == retries + 1


def test_a_crash_does_not_fail_the_tasks_queued_behind_it(signals):
    run = ray.remote(num_cpus=4, max_retries=0)(lambda i: signals.crash() if i == 5 else i)
    ray.get([run.remote(0) for _ in range(100)])
    refs = [run.remote(i) for i in range(30)]
    with pytest.raises(WorkerCrashedError):
        ray.get(refs.pop(5))
    assert ray.get(refs) == [i for i in range(30) if i != 5]


@pytest.mark.parametrize(
    ("options", "attempts"),
    [
        ({}, 1),
        ({"retry_exceptions": True}, 4),
        ({"retry_exceptions": True, "max_retries": 0}, 1),
        ({"retry_exceptions": [LookupError], "max_retries": 2}, 3),
        ({"retry_exceptions": [OSError]}, 1),
    ],
)
def test_an_exception_is_retried_only_as_asked(signals, options, attempts):
    def fail():
        raise KeyError(signals.send("attempt"))

    with pytest.raises(KeyError) as caught:
        ray.get(call.options(**options).remote(fail))
    assert caught.value.cause.args == (attempts,)
    assert len(signals.values("attempt")) == attempts


def test_max_retries_of_minus_one_has_no_limit(signals):
    def succeed_late():
        assert signals.send("attempt") == 7
        return "done"

    ref = call.options(max_retries=-1, retry_exceptions=True).remote(succeed_late)
    assert ray.get(ref) == "done"


def test_an_unpicklable_argument_is_an_error_at_the_call():
    with pytest.raises(TypeError, match=r"(?s)echo.*lock|lock.*echo"):
        echo.remote(1, threading.Lock())
    assert ray.get(add.remote(1, 1)) == 2


def test_an_unpicklable_function_is_an_error_at_the_call():
    lock = threading.Lock()

    @ray.remote
    def guarded():
        return lock.locked()

    with pytest.raises(TypeError, match="guarded"):
        guarded.remote()


def test_an_unpicklable_result_fails_its_task_alone():
    with pytest.raises(TypeError, match="lock"):
        ray.get(call.remote(lambda: threading.Lock()))
    assert ray.get(add.remote(1, 1)) == 2
