"""An exception keeps its type, message and fields on its way between processes."""

import copy
import dataclasses
import importlib
import json
import pickle
import subprocess
import sys
import threading
import traceback
import urllib.error

import cloudpickle
import pytest

from sunglint import exceptions
from sunglint.core.remote_errors import task_error
from sunglint.exceptions import RayTaskError, UnserializableException


def wrapped(error):
    try:
        raise error
    except BaseException as raised:
        return task_error("work", raised)


def carried(error):
    """What `get` raises after a task has raised `error`."""
    return pickle.loads(cloudpickle.dumps(wrapped(error))).as_instanceof_cause()


class Keywords(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code, self.lock = code, threading.Lock()


class Formatting(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        self.code = code


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class OwnNew(Exception):
    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code


class TwoBases(KeyError, OSError):
    code = 3


class ReadOnly(Exception):
    cause = pid = property(lambda self: "mine")
    code = 3


@pytest.mark.parametrize(
    "error",
    [
        Keywords(code=3),
        Formatting(3),
        Slotted(3),
        Frozen(3),
        OwnNew(code=3),
        TwoBases(),
        ReadOnly(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_users_class_keeps_its_type_message_and_fields(error):
    arrived = carried(error)
    assert isinstance(arrived, type(error))
    assert isinstance(arrived, RayTaskError)
    assert (arrived.code, arrived.args) == (3, error.args)
    assert "in wrapped" in str(arrived)
    assert type(error).__name__ in "".join(traceback.format_exception(arrived))


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (OSError(2, "gone", "a", None, "b"), ("errno", "strerror", "filename", "filename2")),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ("object", "start", "reason")),
        (SyntaxError("bad", ("f.py", 1, 2, "x y")), ("msg", "filename", "lineno", "text")),
        (ModuleNotFoundError("none", name="m", path="p"), ("name", "path", "msg")),
        (AttributeError("none", name="a"), ("name",)),
        (StopIteration(5), ("value",)),
        (KeyError(("a", 1)), ("args",)),
        (json.JSONDecodeError("bad", "{\n", 2), ("msg", "lineno", "pos")),
        (subprocess.CalledProcessError(2, ["ls"], stderr=b"e"), ("returncode", "cmd", "stderr")),
        (urllib.error.HTTPError("url", 404, "missing", {}, None), ("code", "reason")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_standard_exception_keeps_its_fields(error, fields):
    arrived = carried(error)
    assert isinstance(arrived, type(error))
    assert [getattr(arrived, name) for name in fields] == [getattr(error, name) for name in fields]
    assert str(arrived.cause) == str(error)
    assert "in wrapped" in "".join(traceback.format_exception(arrived))


def test_an_argument_that_cannot_be_pickled_is_described():
    assert carried(ValueError("held", threading.Lock())).args == ("held", "<unpicklable lock>")


def test_exceptions_that_hold_each_other_still_travel():
    first, second = KeyError("first"), Keywords(code=3)
    first.other, second.other = second, first
    first.args += (first,)
    arrived = carried(first)
    assert (arrived.args[0], arrived.other.code) == ("first", 3)


def test_a_class_that_cannot_be_pickled_arrives_as_its_base():
    class Local(KeyError):
        lock = threading.Lock()

    arrived = carried(Local("k"))
    assert isinstance(arrived, KeyError)
    assert "Local: 'k'" in str(arrived)


def test_a_class_that_the_reader_lacks_arrives_with_its_name_and_traceback(monkeypatch, tmp_path):
    (tmp_path / "writers_own.py").write_text("class Formatting(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("writers_own")
    error = module.Formatting("code 3")
    error.__notes__ = ["a note"]
    data = cloudpickle.dumps(wrapped(error))
    del module.Formatting
    arrived = pickle.loads(data).as_instanceof_cause()
    assert isinstance(arrived, UnserializableException)
    assert "Formatting: code 3" in str(arrived.cause)
    assert "in wrapped" in str(arrived)


def test_a_class_that_cannot_be_subclassed_keeps_its_own_type():
    class Final(Exception):
        def __init_subclass__(cls):
            raise TypeError("final")

    arrived = carried(Final("only"))
    assert type(arrived) is Final
    assert "in wrapped" in "".join(traceback.format_exception(arrived))


def test_an_error_from_a_nested_task_keeps_its_first_cause():
    arrived = carried(carried(Keywords(code=3)))
    assert (type(arrived.cause), arrived.code) == (Keywords, 3)
    assert str(arrived).count("work() failed") == 2


def test_a_caught_error_can_be_copied_and_pickled():
    arrived = carried(Keywords(code=3))
    for again in (copy.copy(arrived), copy.deepcopy(arrived), pickle.loads(pickle.dumps(arrived))):
        assert (type(again), again.code, str(again)) == (type(arrived), 3, str(arrived))


@pytest.mark.parametrize("error", [SystemExit(0), KeyboardInterrupt(), GeneratorExit()], ids=repr)
def test_a_tasks_exit_is_never_mistaken_for_the_readers_own(error):
    arrived = carried(error)
    assert (type(arrived), type(arrived.cause)) == (RayTaskError, type(error))


def test_text_that_is_not_unicode_can_be_sent():
    assert b"\\udcff" in str(carried(ValueError("\udcff"))).encode()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ExceptionGroup came with Python 3.11")
def test_an_exception_group_can_be_split():
    arrived = carried(ExceptionGroup("both", [Keywords(code=3), OSError()]))  # noqa: F821
    matching, rest = arrived.split(Keywords)
    assert (matching.exceptions[0].code, len(rest.exceptions)) == (3, 1)


@pytest.mark.parametrize("name", sorted(set(exceptions.__all__) - {"RayTaskError"}))
def test_each_of_our_errors_survives_pickling(name):
    kind = getattr(exceptions, name)
    error = kind(wrapped(KeyError("k")) if kind is exceptions.ActorDiedError else "text")
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again).keys()) == (kind, str(error), vars(error).keys())
    assert isinstance(carried(error), kind)
