"""How a trainer's datasets reach its workers."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from sunglint.core.spelling import suggestion

if TYPE_CHECKING:
    from sunglint.data import DataIterator, Dataset, ExecutionOptions


class DataConfig:
    """Which datasets are split among the workers, and the options that each runs under.

    `execution_options` is one for all datasets, or a dict by name. They replace a dataset's own,
    but for its `label_selector`, which stays unless they set one. A split gives every rank the
    same number of rows, and drops the few that are left over. The datasets that `keep_all_rows`
    names drop none, for evaluation, so one rank may get one batch more than another.
    `enable_shard_locality` has no effect: a rank's rows never depend on where it runs.
    """

    # For a subclass whose constructor does not call this one.
    _datasets_to_split: tuple[str, ...] | None = None
    _keep_all_rows: tuple[str, ...] | None = ()
    _execution_options: ExecutionOptions | dict[str, ExecutionOptions] | None = None

    def __init__(
        self,
        datasets_to_split: Literal["all"] | Sequence[str] = "all",
        execution_options: ExecutionOptions | Mapping[str, ExecutionOptions] | None = None,
        enable_shard_locality: bool = True,
        dataset_checkpoint_configs: None = None,
        *,
        keep_all_rows: Literal["all"] | Sequence[str] = (),
    ) -> None:
        if dataset_checkpoint_configs:
            raise NotImplementedError(
                "Sunglint does not support DataConfig(dataset_checkpoint_configs=...), and needs "
                "no such setting. Save get_dataset_shard(name).state_dict() with the checkpoint, "
                "and pass it back as get_dataset_shard(name, state_dict=...)."
            )
        self._datasets_to_split = _names(datasets_to_split, "datasets_to_split")
        self._keep_all_rows = _names(keep_all_rows, "keep_all_rows")
        self._execution_options = _checked_options(execution_options)

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[Any] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        """Each rank's iterators, by name. Called for each attempt, and may be overridden."""
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
        for name, given in datasets.items():
            dataset = self._applied(name, given)
            if _includes(self._datasets_to_split, name):
                equal = not _includes(self._keep_all_rows, name)
                iterators = dataset.streaming_split(world_size, equal=equal)
            else:
                iterators = [dataset.iterator() for _ in shards]
            for own, iterator in zip(shards, iterators, strict=True):
                own[name] = iterator
        return shards

    @staticmethod
    def default_ingest_options() -> ExecutionOptions:
        """The current context's options, to change and pass in. They set no `label_selector`."""
        from sunglint.data import DataContext

        options = copy.deepcopy(DataContext.get_current().execution_options)
        options.label_selector = None
        return options

    def _applied(self, name: str, dataset: Dataset) -> Dataset:
        """A copy of the dataset, under the options for that name."""
        options = self._execution_options
        options = options.get(name) if isinstance(options, dict) else options
        if options is None and self.default_ingest_options is not DataConfig.default_ingest_options:
            options = self.default_ingest_options()
        applied = copy.copy(dataset)
        applied._context, applied._name = dataset.context.copy(), dataset._name or name
        if options is not None:
            own = applied.context.execution_options.label_selector
            options = applied.context.execution_options = copy.deepcopy(options)
            options.label_selector = options.label_selector or own
        return applied


def checked_data_config(config: object, datasets: Collection[str]) -> DataConfig:
    """The trainer's `dataset_config`, once every name in it is known to be a dataset's."""
    if config is None:
        return DataConfig()
    if not isinstance(config, DataConfig):
        raise TypeError(f"dataset_config must be a DataConfig, not {type(config).__name__}.")
    options = config._execution_options
    for argument, names in (
        ("datasets_to_split", config._datasets_to_split),
        ("keep_all_rows", config._keep_all_rows),
        ("execution_options", options if isinstance(options, dict) else None),
    ):
        for name in names or ():
            if name not in datasets:
                raise ValueError(
                    f"DataConfig's {argument} names {name!r}, and the trainer's datasets are "
                    f"{list(datasets)}. {suggestion(name, list(datasets))}".rstrip()
                )
    return config


def _names(given: object, argument: str) -> tuple[str, ...] | None:
    """None stands for all."""
    if isinstance(given, str) and given == "all":
        return None
    if not isinstance(given, list | tuple | set) or not all(isinstance(n, str) for n in given):
        raise TypeError(f'{argument} must be "all" or a list of names of datasets, not {given!r}.')
    return tuple(given)


def _includes(names: tuple[str, ...] | None, name: str) -> bool:
    return names is None or name in names


def _checked_options(given: Any) -> ExecutionOptions | dict[str, ExecutionOptions] | None:
    if given is None:
        return None
    from sunglint.data import DataContext, ExecutionOptions

    for options in given.values() if isinstance(given, Mapping) else [given]:
        if not isinstance(options, ExecutionOptions):
            raise TypeError(
                "execution_options must be an ExecutionOptions, or a dict of them by the name of "
                f"a dataset. It holds {options!r}."
            )
        DataContext(execution_options=options)._checked()
    return dict(given) if isinstance(given, Mapping) else given
