"""The callbacks that tie a backend and datasets to the life of each worker group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sunglint.train._errors import WorkerGroupError, is_death
from sunglint.train._group.worker_group import WorkerGroup
from sunglint.train._hooks.manager import BuiltInCallback, CallbackManager
from sunglint.train._worker.context import current_run
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.callback import TrainControllerState, WorkerGroupCallback, WorkerGroupContext

if TYPE_CHECKING:
    from sunglint.data import Dataset


class BackendCallback(BuiltInCallback, WorkerGroupCallback):
    def __init__(self, config: BackendConfig, manager: Callable[[], CallbackManager]) -> None:
        """`manager` gives the manager that this callback is to be part of."""
        self._config = config
        self._manager = manager
        self._backend: Backend | None = None

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        call = self._manager().call_method
        self._backend = call(self._config, "backend_cls")
        call(self._backend, "on_start", worker_group, self._config)
        call(self._backend, "on_training_start", worker_group, self._config)

    def before_worker_group_shutdown(self, worker_group: WorkerGroup) -> None:
        backend, self._backend = self._backend, None
        if backend is None:
            return
        try:
            self._manager().call_method(backend, "on_shutdown", worker_group, self._config)
        except Exception as error:
            # A dead worker has nothing left to shut down, and must not stand in a restart's way.
            causes = error.worker_failures.values() if isinstance(error, WorkerGroupError) else ()
            if not any(map(is_death, (error, *causes))):
                raise


class DatasetsCallback(BuiltInCallback, WorkerGroupCallback):
    """Splits each dataset equally among the ranks, afresh for each attempt."""

    def __init__(self, datasets: Mapping[str, Dataset], config: Any = None, record: Any = None) -> None:
        self._datasets = datasets
        self._shards: dict[str, Any] = {}

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        if not self._datasets:
            return
        from sunglint.data._ingest.shards import make_shards

        size = len(worker_group)
        cpus = worker_group.shape.resources.get("CPU", 0) * size
        for name, dataset in self._datasets.items():
            self._shards[name] = make_shards(dataset, size, equal=True, borrowed_cpus=cpus)
        worker_group.gather(
            [
                worker_group.execute_single_async(
                    rank,
                    _receive_shards,
                    {name: shards.iterators[rank] for name, shards in self._shards.items()},
                )
                for rank in range(size)
            ]
        )

    def after_worker_finish(self, rank: int) -> None:
        for shards in self._shards.values():
            shards.finish(rank)

    def after_worker_group_shutdown(self, worker_group_context: WorkerGroupContext) -> None:
        self._release()

    def after_run_state(self, entered: TrainControllerState) -> None:
        if entered.is_terminal():  # An abort may have come at any moment.
            self._release()

    def _release(self) -> None:
        while self._shards:
            self._shards.popitem()[1].release()


def _receive_shards(shards: dict[str, Any]) -> None:
    from sunglint.train._datasets import WorkerDatasets

    rank = current_run("get_dataset_shard")
    rank.shards, rank.datasets = shards, WorkerDatasets(shards)
