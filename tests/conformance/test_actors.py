"""Actors: calls, handles and names."""

import gc
import os
import threading
import uuid

import pytest

import sunglint as ray
from sunglint.exceptions import (
    ActorAlreadyExistsError,
    ActorDiedError,
    PendingCallsLimitExceeded,
)
from sunglint.util import list_named_actors

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
class Log:
    def __init__(self, *items):
        self.items = list(items)

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items

    def call(self, function, *args):
        return function(*args)

    @ray.method(num_returns=2)
    def ends(self):
        return self.items[0], self.items[-1]

    @staticmethod
    def static(value):
        return value

    @classmethod
    def class_name(cls):
        return cls.__name__


@ray.remote
def call(function, *args):
    return function(*args)


@pytest.fixture
def name():
    return f"log-{uuid.uuid4().hex}"


def test_calls_run_in_order_on_one_state(spawn):
    log = spawn(Log, ray.put("first"))
    assert ray.get([log.add.remote(i) for i in range(500)]) == list(range(2, 502))
    assert ray.get(log.read.remote()) == ["first", *range(500)]


def test_a_call_that_waits_for_its_argument_keeps_its_place(spawn, signals):
    log = spawn(Log)
    ray.get(log.__ray_ready__.remote())
    log.add.remote(call.remote(signals.wait, "go"))
    second = log.add.remote("second")
    assert ray.wait([second], timeout=0.1)[0] == []
    signals.send("go", "first")
    assert ray.get(log.read.remote()) == ["first", "second"]


def test_out_of_order_execution_lets_a_call_pass_one_that_waits(spawn, signals):
    log = spawn(Log.options(allow_out_of_order_execution=True))
    late = log.add.remote(call.remote(signals.wait, "go"))
    assert ray.get(log.add.remote("early"), timeout=30) == 1
    signals.send("go")
    assert ray.get(late) == 2


def test_an_actor_survives_a_failed_call_and_a_failed_argument(spawn):
    log = spawn(Log, "kept")
    failed = log.call.remote(lambda: 1 / 0)
    for ref in (failed, log.add.remote(failed)):
        with pytest.raises(ZeroDivisionError):
            ray.get(ref)
    with pytest.raises(TypeError, match="lock"):
        log.add.remote(threading.Lock())
    assert ray.get(log.read.remote(), timeout=30) == ["kept"]


def test_every_kind_of_method_can_be_called(spawn):
    log = spawn(Log, "a", "b")
    assert ray.get(log.ends.remote()) == ["a", "b"]
    assert ray.get(log.ends.options(num_returns=1).remote()) == ("a", "b")
    assert ray.get(log.static.remote(value=1)) == 1
    assert ray.get(log.class_name.remote()) == "Log"
    assert ray.get(log.__ray_ready__.remote()) is True
    assert ray.get(log.__ray_call__.remote(lambda self, i: self.items[i], 1)) == "b"
    assert ray.get(log.call.remote(lambda: threading.current_thread() is threading.main_thread()))
    with pytest.raises(AttributeError, match="Did you mean 'read'"):
        log.raed.remote()
    with pytest.raises(TypeError, match="item"):
        log.add.remote()


def test_inherited_and_special_methods_can_be_called(spawn):
    class Base:
        def __init__(self, factor):
            self.factor = factor

        def scale(self, x):
            return self.factor * x

    @ray.remote
    class Model(Base):
        def __init__(self):
            super().__init__(3)

        def __call__(self, x):
            return super().scale(x) + 1

    model = spawn(Model)
    assert ray.get([model.scale.remote(2), model.__call__.remote(2)]) == [6, 7]


def test_a_handle_works_in_tasks_and_each_caller_keeps_its_order(spawn):
    def write(log, caller):
        ray.get([log.add.remote((caller, i)) for i in range(50)])
        return log

    log = spawn(Log)
    assert ray.get([call.remote(write, log, caller) for caller in "ab"]) == [log, log]
    items = ray.get(ray.get(ray.put(log)).read.remote())
    for caller in "ab":
        assert [i for who, i in items if who == caller] == list(range(50))


def test_one_actors_result_can_be_anothers_argument(spawn):
    a, b = spawn(Log, "x"), spawn(Log)
    ref = a.read.remote()
    b.add.remote(ref)
    b.call.remote(lambda other, box: ray.get(other.add.remote(ray.get(box[0]))), a, [ref])
    assert ray.get(b.read.remote()) == [["x"]]
    assert ray.get(a.read.remote()) == ["x", ["x"]]


def test_a_finished_result_is_not_held_back_by_the_next_call(spawn, signals):
    log = spawn(Log)
    ray.get([log.add.remote(i) for i in range(300)])
    quick = [log.add.remote(i) for i in range(20)]
    log.call.remote(signals.wait, "go")
    assert ray.get(quick, timeout=30) == list(range(301, 321))


def test_an_actor_ends_with_its_last_handle_after_finishing_its_calls(signals, gone):
    log = Log.remote()
    ref = log.call.remote(lambda: (signals.wait("go"), os.getpid())[1])
    del log
    gc.collect()
    signals.send("go")
    gone(ray.get(ref))


def test_a_handle_inside_a_stored_value_keeps_the_actor_alive(gone):
    box = ray.put([Log.remote("kept")])
    pid = ray.get(ray.get(box)[0].call.remote(lambda: os.getpid()))
    gc.collect()
    assert ray.get(call.remote(lambda box: ray.get(box[0].read.remote()), box)) == ["kept"]
    del box
    gone(pid)


def test_a_named_actor_is_found_from_anywhere_until_it_dies(spawn, name, eventually):
    log = spawn(Log.options(name=name), "x")
    assert ray.get_actor(name) == log
    assert ray.get(ray.get_actor(name).ends.remote()) == ["x", "x"]
    assert ray.get(call.remote(lambda: ray.get(ray.get_actor(name).read.remote()))) == ["x"]
    assert name in list_named_actors()
    ray.kill(log)
    eventually(lambda: name not in list_named_actors())
    with pytest.raises(ValueError, match=name):
        ray.get_actor(name)


def test_a_name_is_free_as_soon_as_its_actor_is_killed(spawn, name):
    old = spawn(Log.options(name=name), "old")
    with pytest.raises(ActorAlreadyExistsError, match=name):
        Log.options(name=name).remote()
    ray.kill(old)
    assert ray.get(spawn(Log.options(name=name), "new").read.remote()) == ["new"]


def test_get_if_exists_gives_racing_callers_one_actor(spawn, name):
    shared = Log.options(name=name, get_if_exists=True, lifetime="detached")
    handles = ray.get([call.remote(lambda i: shared.remote(i), i) for i in range(3)])
    assert set(handles) == {spawn(shared, "unused")}
    assert ray.get(handles[0].read.remote()) in ([0], [1], [2])


def test_namespaces_keep_names_apart(spawn, name):
    log = spawn(Log.options(name=name, namespace="elsewhere"))
    assert ray.get_actor(name, namespace="elsewhere") == log
    assert {"name": name, "namespace": "elsewhere"} in list_named_actors(all_namespaces=True)
    assert name not in list_named_actors()
    with pytest.raises(ValueError, match="elsewhere"):
        ray.get_actor(name)


def test_an_actor_dies_with_its_creator_unless_it_is_detached(spawn, name, gone):
    def create():
        return Log.remote(), Log.options(name=name, lifetime="detached").remote("kept")

    parent = spawn(Log)
    owned, detached = ray.get(parent.call.remote(create))
    pid, _ = ray.get([each.call.remote(lambda: os.getpid()) for each in (owned, detached)])
    del detached
    ray.kill(parent)
    gone(pid)
    with pytest.raises(ActorDiedError):
        ray.get(owned.read.remote(), timeout=30)
    assert ray.get(ray.get_actor(name).read.remote()) == ["kept"]
    ray.kill(ray.get_actor(name))


def test_max_pending_calls_refuses_the_call_over_the_limit(spawn, signals):
    log = spawn(Log.options(max_pending_calls=2))
    refs = [log.call.remote(signals.wait, "go"), log.add.remote(1)]
    with pytest.raises(PendingCallsLimitExceeded):
        log.add.remote(2)
    signals.send("go")
    ray.get(refs)
    assert ray.get(log.read.remote()) == [1]
