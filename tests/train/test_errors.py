"""Whose fault a failure was, and how several ranks' errors become one."""

import errno
import pickle

import pytest

from sunglint.exceptions import (
    ActorDiedError,
    OutOfMemoryError,
    RaySystemError,
    RayTaskError,
)
from sunglint.train import ControllerError, Fault
from sunglint.train._errors import worker_group_error
from sunglint.train._faults import stamp

GLOO = "[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:1"


def raised(error, traceback="Traceback: in loop"):
    return RayTaskError("train", traceback, error).as_instanceof_cause()


def died(how):
    return ActorDiedError(error_msg=f"The actor died: its worker {how}.")


@pytest.mark.parametrize(
    ("error", "kind", "detail"),
    [
        (raised(KeyError()), "training_code", "KeyError"),
        (raised(FileNotFoundError(errno.ENOENT, "")), "training_code", "FileNotFoundError"),
        (raised(died("was killed by SIGKILL")), "training_code", "ActorDiedError"),
        (died("exited with status 3"), "training_code", "exit status 3"),
        (raised(MemoryError()), "system", "memory"),
        (raised(OSError(errno.ENOSPC, "")), "system", "disk"),
        (died("was killed by SIGSEGV"), "system", "SIGSEGV"),
        (died("was killed by SIGKILL because memory ran out"), "system", "memory"),
        (OutOfMemoryError(), "system", "memory"),
        (ActorDiedError(preempted=True), "system", "node loss"),
        (ActorDiedError(), "system", "worker death"),
        (RaySystemError(), "system", "RaySystemError"),
    ],
)
def test_a_ranks_error_tells_whose_fault_it_was(error, kind, detail):
    assert worker_group_error({3: error}).fault.to_dict() == {
        "kind": kind,
        "detail": detail,
        "ranks": [3],
    }


def test_an_error_in_the_controller_is_sunglints_unless_the_system_raised_it():
    assert str(ControllerError(KeyError("k"))) == (
        "KeyError: 'k'\nThe fault lies with Sunglint's own code (KeyError)."
    )
    assert ControllerError(PermissionError()).fault == Fault("system", "PermissionError")


def test_the_earliest_failure_comes_first_whenever_it_arrives(monkeypatch):
    early, late = KeyError(), ValueError()
    for at, error in enumerate([early, late], 1):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda at=at: at)
            stamp(error)
    error = worker_group_error({0: raised(late), 1: raised(early)})
    assert list(error.worker_failures.items()) == [(1, early), (0, late)]
    assert error.fault == Fault("training_code", "KeyError", (1,))


@pytest.mark.parametrize("cause", [died("was killed by SIGKILL"), raised(RuntimeError("mine"))])
def test_collective_errors_are_consequences_and_identical_tracebacks_are_folded(cause):
    echoes = {rank: raised(RuntimeError(GLOO), "in all_reduce") for rank in (3, 0)}
    error = worker_group_error({**echoes, 2: cause})
    assert (list(error.worker_failures), error.consequences) == ([2, 3, 0], (0, 3))
    assert error.fault.ranks == (2,)
    assert str(error).startswith("Rank 2 ")
    assert "Ranks 0, 3, as a consequence of rank 2's failure, raised RuntimeError" in str(error)
    assert str(error).count("in all_reduce") == 1


def test_collective_errors_alone_are_nobodys_consequences():
    error = worker_group_error({rank: raised(RuntimeError(GLOO)) for rank in (0, 1)})
    assert (error.consequences, error.fault.ranks) == ((), (0, 1))


def test_the_fault_survives_pickling():
    for error in (worker_group_error({1: raised(KeyError())}), ControllerError(MemoryError())):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.fault) == (type(error), str(error), error.fault)
