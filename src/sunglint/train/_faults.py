"""Whose fault a failure was, and the marks by which an error carries that between processes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

ErrorT = TypeVar("ErrorT", bound=BaseException)


class FaultKind(str, Enum):
    """Who is to blame. Each member equals its value, so `kind == "system"` works."""

    TRAINING_CODE = "training_code"
    CALLBACK = "callback"
    SYSTEM = "system"
    SUNGLINT = "sunglint"
    ABORT = "abort"

    def __str__(self) -> str:
        return self.value


_CULPRITS = {
    FaultKind.TRAINING_CODE: "the training code",
    FaultKind.CALLBACK: "a callback",
    FaultKind.SYSTEM: "the system",
    FaultKind.SUNGLINT: "Sunglint's own code",
    FaultKind.ABORT: "an abort",
}


@dataclass(frozen=True)
class Fault:
    """Whose fault a failure was."""

    kind: FaultKind
    detail: str
    """An error's type, a callback's `Class.hook`, a signal's name, "memory", "node loss", ..."""
    ranks: tuple[int, ...] = ()
    """The ranks that failed first; empty if the failure was not in a worker."""

    def __str__(self) -> str:
        return f"{_CULPRITS[self.kind]} ({self.detail})"

    def to_dict(self) -> dict[str, Any]:
        """The form that the journal and the history keep."""
        return {"kind": self.kind.value, "detail": self.detail, "ranks": list(self.ranks)}

    @classmethod
    def _from_dict(cls, fields: dict[str, Any]) -> Fault:
        """The reverse of `to_dict`."""
        return cls(FaultKind(fields["kind"]), fields["detail"], tuple(fields["ranks"]))


def blame(error: ErrorT, kind: FaultKind, detail: str) -> ErrorT:
    """Mark an error with its fault. The first mark, made nearest to the cause, stays."""
    vars(error).setdefault("_train_fault", (kind.value, detail))
    return error


@contextlib.contextmanager
def blaming(kind: FaultKind, detail: str) -> Iterator[None]:
    """Mark whatever the block raises."""
    try:
        yield
    except Exception as error:
        blame(error, kind, detail)
        raise


def blamed(error: BaseException) -> Fault | None:
    mark = vars(error).get("_train_fault")
    return None if mark is None else Fault(FaultKind(mark[0]), mark[1])


def stamp(error: BaseException) -> None:
    """Note when a rank's loop failed, since errors need not arrive in the order of their making."""
    vars(error).setdefault("_train_failed_at", time.time())


def stamped(error: BaseException) -> float | None:
    at: float | None = vars(error).get("_train_failed_at")
    return at
