"""The callbacks that tie a backend and datasets to the life of each worker group."""

from __future__ import annotations

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sunglint.train._data_config import DataConfig
from sunglint.train._datasets import WorkerDatasets
from sunglint.train._errors import WorkerGroupError, is_death
from sunglint.train._group.worker_group import WorkerGroup
from sunglint.train._hooks.manager import BuiltInCallback, CallbackManager
from sunglint.train._worker.context import current_run
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.callback import TrainControllerState, WorkerGroupCallback, WorkerGroupContext

if TYPE_CHECKING:
    from sunglint.data import Dataset
    from sunglint.data._ingest.shards import Shard

logger = logging.getLogger("sunglint.train")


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
    """Gives the ranks their datasets, afresh for each attempt."""

    def __init__(
        self, datasets: Mapping[str, Dataset], config: DataConfig, record: Callable[..., None]
    ) -> None:
        """`record` adds to the run's journal."""
        self._datasets = datasets
        self._config = config
        self._record = record
        self._shards: list[tuple[str, int, Shard]] = []
        """Each with its dataset's name and its worker's rank."""

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        if not self._datasets:
            return
        from sunglint.data._ingest.shards import Shard
        from sunglint.data._sharing.claims import Loan

        actors = worker_group._actors
        size, node_ids = len(actors), [at.node_id for at in actors.locations]
        datasets = {name: self._config._applied(name, ds) for name, ds in self._datasets.items()}
        wholes = {n: self._config._applied(n, ds).iterator() for n, ds in self._datasets.items()}
        given = self._config.configure(datasets, size, [*actors.workers], [*node_ids])
        _check_iterators(given, size)
        for rank, iterators in enumerate(given):
            supplies = ((name, iterator._supply) for name, iterator in iterators.items())
            self._shards += [(name, rank, s) for name, s in supplies if isinstance(s, Shard)]

        cpus = actors.shape.resources.get("CPU", 0)
        loan = Loan(uuid.uuid4().hex, {node: n * cpus for node, n in Counter(node_ids).items()})
        for iterators in (wholes, *given):
            for iterator in iterators.values():
                iterator._supply.lend(loan if cpus else 0)
        actors.gather(
            [
                actors.execute_single_async(rank, _receive, WorkerDatasets(dict(own), wholes))
                for rank, own in enumerate(given)
            ]
        )

    def after_worker_finish(self, rank: int) -> None:
        for _, owner, shard in self._shards:
            if owner == rank:
                shard.finish()

    def after_worker_group_shutdown(self, worker_group_context: WorkerGroupContext) -> None:
        self._release()

    def after_run_state(self, entered: TrainControllerState) -> None:
        if entered.is_terminal():  # An abort may have come at any moment.
            self._release()

    def _release(self) -> None:
        splits, self._shards = {shard.split: name for name, _, shard in self._shards}, []
        try:
            for split, name in splits.items():
                if dropped := split.dropped_rows():
                    self._record("ingest", dataset=name, dropped_rows=dropped)
                    logger.info(
                        "%d row(s) of the dataset %r were left out, so that all ranks got as many. "
                        "DataConfig(keep_all_rows=[%r]) gives every row once.",
                        *(dropped, name, name),
                    )
        finally:
            for split in splits:
                split.release()


def _check_iterators(given: Any, size: int) -> None:
    from sunglint.data import DataIterator

    if not (
        isinstance(given, Sequence)
        and len(given) == size
        and all(isinstance(own, Mapping) for own in given)
        and all(isinstance(each, DataIterator) for own in given for each in own.values())
    ):
        raise TypeError(
            f"DataConfig.configure must return a list of {size} dicts, one for each worker, of "
            f"DataIterators by name. It returned {given!r}."
        )


def _receive(datasets: WorkerDatasets) -> None:
    current_run("get_dataset_shard").datasets = datasets
