"""Joins the workers into one XGBoost collective.

The tracker, through which they find each other, runs in rank 0's process. XGBoost has no way to
stop one that still waits for a worker, and there its threads and its port end with the group.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from sunglint import train
from sunglint.train._boosting import LOOPBACK
from sunglint.train._group.worker_group import on_one_machine
from sunglint.train.backend import Backend, BackendConfig
from sunglint.util import get_node_ip_address

if TYPE_CHECKING:
    from sunglint.train.callback import WorkerGroup


@dataclass
class XGBoostConfig(BackendConfig):
    """How XGBoost's workers talk. "rabit" is the only communicator."""

    xgboost_communicator: str = "rabit"

    _preload: ClassVar[tuple[str, ...]] = ("xgboost", "sunglint.train.xgboost")

    def __post_init__(self) -> None:
        if self.xgboost_communicator != "rabit":
            raise NotImplementedError(
                f'xgboost_communicator must be "rabit", not {self.xgboost_communicator!r}.'
            )

    @property
    def backend_cls(self) -> type[Backend]:
        return XGBoostBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return _in_the_collective

    @property
    def framework(self) -> str:
        return "xgboost"

    def to_dict(self) -> dict[str, Any]:
        return {"xgboost_communicator": self.xgboost_communicator}


class XGBoostBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: XGBoostConfig) -> None:
        if len(worker_group) > 1:
            address = worker_group.execute_single(0, _start_tracker, on_one_machine(worker_group))
            worker_group.execute(_remember_tracker, address)


_tracker: Any = None
_tracker_address: dict[str, Any] = {}


def _start_tracker(one_machine: bool) -> dict[str, Any]:
    global _tracker
    _tracker = RabitTracker(
        n_workers=train.get_context().get_world_size(),
        host_ip=LOOPBACK if one_machine else get_node_ip_address(),
        sortby="task",
    )
    _tracker.start()
    return dict(_tracker.worker_args())


def _remember_tracker(address: dict[str, Any]) -> None:
    _tracker_address.update(address)


@contextlib.contextmanager
def _in_the_collective() -> Iterator[None]:
    """XGBoost keeps a communicator for each thread, so the loop's own thread must join."""
    if not _tracker_address:  # A worker on its own opens no port.
        yield
        return
    # The tracker ranks the workers by sorting these as text.
    task_id = f"{train.get_context().get_world_rank():09}"
    communicator = CommunicatorContext(**_tracker_address, dmlc_task_id=task_id)
    communicator.__enter__()
    yield
    # Not after an error: leaving would wait for a tracker that may be dead, and hold up the
    # news on which the controller ends all the workers.
    communicator.__exit__(None, None, None)
