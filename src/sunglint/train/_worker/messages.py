"""What a rank and the controller say to each other while the training loop runs.

Each rank has two lines, and on each of them every message gets exactly one reply:

    CALLS    Report     ->  Proceed, or Upload if the rank has a checkpoint
             Meet       ->  Answer
             Ask        ->  Answer, with the run's checkpoints
             Note       ->  Answer
    UPLOADS  Uploaded   ->  Proceed, once the checkpoint is committed

The second line lets an upload finish while the loop is in a later call.
"""

from __future__ import annotations

from enum import Enum, IntEnum
from typing import Any, NamedTuple

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._storage.index import ValidationRequest
from sunglint.train._storage.layout import Upload


class Line(IntEnum):
    CALLS = 0
    UPLOADS = 1


class Call(Enum):
    """The calls at which all ranks meet."""

    REPORT = "report()"
    BARRIER = "barrier()"
    BROADCAST = "broadcast_from_rank_zero()"
    PREEMPTION = "get_preemption_info()"


class Report(NamedTuple):
    where: str
    """The file and line of the user's call."""
    metrics: dict[str, Any]
    folder_name: str | None = None
    has_checkpoint: bool = False
    in_background: bool = False
    in_place: bool = False
    """The user's own code puts the files in the run's folder."""
    stored_as: str | None = None
    """Their folder, if it has done so already."""
    step_s: float = 0.0
    """How long the rank has worked since its last report."""
    validation: ValidationRequest | None = None

    @property
    def call(self) -> Call:
        return Call.REPORT


class Meet(NamedTuple):
    where: str
    call: Call
    payload: bytes | None = None


class Ask(NamedTuple):
    """For the run's checkpoints, once those that have been reported are committed."""

    timeout_s: float | None
    validated: bool = False
    """Their validations must have ended too."""


class Note(NamedTuple):
    fields: dict[str, Any]


class Uploaded(NamedTuple):
    name: str
    """The checkpoint to which this rank has added its files."""


class Proceed(NamedTuple):
    commits: int
    """How many checkpoints this attempt has stored."""
    latest: Checkpoint | None
    """None if the rank has been told of it before."""


class Answer(NamedTuple):
    value: Any = None


Message = Report | Meet | Ask | Note | Uploaded
Reply = Upload | Proceed | Answer
