"""Whose fault a failure was, and how several ranks' errors become one."""

import errno
import pickle
import sys
import traceback

import pytest

from sunglint.exceptions import (
    ActorDiedError,
    OutOfMemoryError,
    RaySystemError,
    RayTaskError,
)
from sunglint.train import ControllerError, Fault
from sunglint.train._errors import add_note, full_text, worker_group_error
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
        (ActorDiedError(error_msg="it called exit_actor()"), "training_code", "exit_actor"),
        (raised(OSError(errno.EIO, "")), "system", "disk"),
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


def test_an_error_whose_text_is_broken_is_still_the_training_codes():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

    assert worker_group_error({0: raised(Mute())}).fault == Fault("training_code", "Mute", (0,))


def test_notes_are_shown_once_whether_or_not_python_prints_them(monkeypatch):
    def errors():
        cause = KeyError()
        add_note(cause, "on the cause")
        remote = raised(cause, "".join(traceback.format_exception(cause)))
        for error in (ControllerError(cause), worker_group_error({0: remote})):
            add_note(error, "on the error")
            yield error

    def counts(text):
        return text.count("on the cause"), text.count("on the error")

    if sys.version_info >= (3, 11):
        for error in errors():
            assert counts("".join(traceback.format_exception(error))) == (1, 1)
            assert counts(full_text(error)) == (1, 1)
        monkeypatch.setattr("sunglint.train._errors._PYTHON_PRINTS_NOTES", False)
        monkeypatch.setattr(traceback, "format_exception", lambda error, chain=True: [repr(error)])
    for error in errors():
        assert counts(str(error)) == counts(full_text(error)) == (1, 1)
