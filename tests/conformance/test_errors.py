"""An exception raised remotely is caught by its own type."""

import errno
import sys
import threading

import pytest

import sunglint as ray
from sunglint.exceptions import GetTimeoutError, RayError, RayTaskError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


def raised_by(function):
    try:
        ray.get(call.remote(function), timeout=30)
    except GetTimeoutError as error:
        if not isinstance(error, RayTaskError):
            raise
        return error
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


def test_the_error_has_both_types_its_cause_and_the_remote_traceback():
    def look_up_customer():
        raise KeyError("alice")

    error = raised_by(look_up_customer)
    assert isinstance(error, KeyError)
    assert isinstance(error, RayTaskError)
    assert (type(error.cause), error.cause.args) == (KeyError, ("alice",))
    assert "in look_up_customer" in str(error)
    assert "KeyError: 'alice'" in str(error)


def test_a_constructor_with_keyword_arguments_and_a_lock_are_no_obstacle():
    class QuotaError(Exception):
        def __init__(self, *, user, limit):
            super().__init__(f"{user} is over {limit}")
            self.user, self.limit, self.lock = user, limit, threading.Lock()

    def spend():
        raise QuotaError(user="alice", limit=3)

    error = raised_by(spend)
    assert isinstance(error, QuotaError)
    assert (error.user, error.limit, str(error.cause)) == ("alice", 3, "alice is over 3")
    assert "in spend" in str(error)


def test_an_os_error_keeps_its_number_and_file_name():
    error = raised_by(lambda: open("/no/such/file"))  # noqa: SIM115
    assert isinstance(error, FileNotFoundError)
    assert (error.errno, error.filename) == (errno.ENOENT, "/no/such/file")


def test_the_traceback_shows_a_chained_exception():
    def translate():
        try:
            int("x")
        except ValueError as error:
            raise RuntimeError("bad input") from error

    assert "invalid literal" in str(raised_by(translate))


def test_an_error_passes_up_through_nested_tasks():
    error = raised_by(lambda: ray.get(call.remote(lambda: 1 / 0)))
    assert isinstance(error, ZeroDivisionError)
    assert type(error.cause) is ZeroDivisionError


def test_a_task_whose_argument_failed_fails_alike_without_running(signals):
    failed = call.remote(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ray.get(call.remote(signals.send, "ran", call.remote(signals.send, "ran", failed)))
    assert signals.values("ran") == []


def test_a_failed_ref_raises_each_time():
    ref = call.remote(lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            ray.get(ref)


def test_one_of_our_own_errors_raised_in_a_task_keeps_its_type():
    def time_out():
        raise GetTimeoutError("inner")

    error = raised_by(time_out)
    assert isinstance(error, GetTimeoutError)
    assert isinstance(error, RayTaskError)


def test_a_caught_error_can_be_passed_inside_a_value():
    error = raised_by(lambda: {}["k"])
    [back] = ray.get(call.remote(lambda box: box, [error]))
    assert isinstance(back, KeyError)
    assert str(back) == str(error)


def test_endless_recursion_is_an_ordinary_error():
    def recurse():
        recurse()

    assert isinstance(raised_by(recurse), RecursionError)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ExceptionGroup came with Python 3.11")
def test_an_exception_group_keeps_its_members():
    def fail_twice():
        raise ExceptionGroup("both", [KeyError("a"), OSError("b")])  # noqa: F821

    error = raised_by(fail_twice)
    assert [type(member) for member in error.exceptions] == [KeyError, OSError]


def test_sys_exit_in_a_task_does_not_end_the_driver():
    with pytest.raises(RayError) as caught:
        ray.get(call.options(max_retries=0).remote(lambda: sys.exit(3)), timeout=30)
    assert not isinstance(caught.value, SystemExit | GetTimeoutError)
