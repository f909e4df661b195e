"""One validation as remote work: what runs in its worker, and the controller's hold on it."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from sunglint.core import loan, objects, session
from sunglint.core.confinement import INHERITED
from sunglint.core.labels import Selector
from sunglint.core.refs import ObjectRef
from sunglint.core.resources import resource_tuple
from sunglint.exceptions import RayError
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._scaling.janitor import groups_of_task
from sunglint.train._storage.metric_values import Metrics, without_tensors
from sunglint.train._validation.room import Need

_HISTORY_S = 5.0


class Measured(NamedTuple):
    metrics: Metrics
    node_id: str


def validate(
    function: Callable[..., Any], checkpoint: Checkpoint, kwargs: dict[str, Any], on_loan: float
) -> Measured:
    with loan.borrowing(on_loan):
        try:
            metrics = function(checkpoint, **kwargs)
        except SystemExit as exit:
            raise RuntimeError(f"The validation function called sys.exit({exit.code!r}).") from exit
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"The validation function must return a dict of metrics, not {type(metrics).__name__}."
        )
    return Measured(without_tensors(metrics), session.engine().identity().node_id)


class Task:
    def __init__(self, ref: ObjectRef[Measured], need: Need, timeout_s: float | None) -> None:
        self.ref = ref
        self.need = need
        self.began = time.monotonic()
        self.was_late = False
        self._engine = session.engine()
        # The controller may be waiting for the very resources that a stuck validation holds.
        self._timer = threading.Timer(min(timeout_s or 0, threading.TIMEOUT_MAX), self._expire)
        self._timer.daemon = True
        if timeout_s is not None:
            self._timer.start()

    @functools.cached_property
    def future(self) -> Future[Measured]:
        return self.ref.future()

    def result(self) -> Measured:
        self._timer.cancel()
        return objects.get(self.ref)

    def kill(self) -> None:
        """End its process, which may be stuck in C code, and whatever it has started."""
        self._timer.cancel()
        if session.current is self._engine:
            with contextlib.suppress(RayError):
                objects.cancel(self.ref, force=True)
                self.ref.future()  # Its error then counts as read, and is not printed.

    def unplaced_work(self, bounds: Selector) -> Iterator[Need]:
        """What the function has asked for, and not been given."""
        from sunglint.util.state import list_tasks
        from sunglint.util.state.exception import RayStateApiException

        task_id = self.ref.task_id().hex()
        for group in groups_of_task(task_id):
            if group.state == "PENDING":
                bundles = group.spec.bundles
                yield Need(bundles[0], tuple(dict.fromkeys(group.spec.selectors)), len(bundles))
        filters = [("parent_task_id", "=", task_id), ("state", "=", "PENDING_NODE_ASSIGNMENT")]
        with contextlib.suppress(RayStateApiException):  # A session may keep no history.
            for child in list_tasks(filters=filters, timeout=_HISTORY_S, detail=True):
                resources = resource_tuple(child["required_resources"] or {})
                fallbacks = child["fallback_strategy"] or ()
                own = map(Selector.parse, [child["label_selector"], *fallbacks])
                yield Need(resources, tuple(bounds.narrowed(s, "A task", INHERITED) for s in own))

    def _expire(self) -> None:
        self.was_late = True
        self.kill()
