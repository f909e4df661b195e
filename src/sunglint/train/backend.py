"""How a framework joins a group of workers into one job. Subclass both classes to add one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from sunglint.train._group.worker_group import WorkerGroup

__all__ = ["Backend", "BackendConfig"]


class Backend:
    """Runs in the process that called `fit()`, once for each attempt.

    `worker_group` has a length, and `execute`, `execute_async`, `execute_single` and
    `execute_single_async` to run a function in its workers.
    """

    def on_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """The workers are up and know their ranks."""

    def on_training_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """The training loops are about to begin."""

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """The workers are about to be stopped. After a failure, some may be dead."""


@dataclass
class BackendConfig:
    """A backend's settings."""

    _preload: ClassVar[tuple[str, ...]] = ()
    """Slow imports that the engine may do once for all workers."""

    @property
    def backend_cls(self) -> type[Backend]:
        """The Backend that sets the framework up. Override this to name your own."""
        return Backend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Makes the context manager that each worker holds around its training loop."""
        return contextlib.nullcontext

    @property
    def framework(self) -> str | None:
        """The name of the framework that it sets up, such as "torch"."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The settings that are fit to be shown. By default, none."""
        return {}

    def _modules_to_preload(self) -> tuple[str, ...]:
        """Asked in `fit()`, so that the answer may follow what the program has imported."""
        return self._preload
