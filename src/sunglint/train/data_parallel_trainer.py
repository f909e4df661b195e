"""The trainer that every framework's trainer is made from."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from sunglint.core import objects, session
from sunglint.core.arguments import check_type
from sunglint.core.refs import ObjectRef
from sunglint.train._config import LoggingConfig, RunConfig, ScalingConfig, removed
from sunglint.train._controller.shell import Controller
from sunglint.train._data_config import DataConfig, checked_data_config
from sunglint.train._hooks.arguments import TrainRunContext
from sunglint.train._hooks.manager import CallbackManager
from sunglint.train._result import Result
from sunglint.train._scaling.janitor import janitor
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.config import ValidationConfig
from sunglint.train._validation.validator import Validation
from sunglint.train._worker.actor import TrainingLoop
from sunglint.train.backend import BackendConfig

if TYPE_CHECKING:
    from sunglint.data import Dataset

__all__ = ["DataParallelTrainer"]

logger = logging.getLogger("sunglint.train")

T = TypeVar("T")

_HOW_TO_RESUME = "To resume a run, give a new trainer the same storage_path and name."


class DataParallelTrainer:
    """Runs one function on a group of workers, and restarts the group when it fails.

    `train_loop_per_worker` takes `train_loop_config`, or no argument. Each of `datasets` is
    shared among the workers as `dataset_config` says, and read with `get_dataset_shard`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: None = None,
        resume_from_checkpoint: None = None,
    ) -> None:
        name = type(self).__name__
        removed(name, "Put it in train_loop_config.", metadata=metadata)
        removed(
            name,
            f"Pass the checkpoint in train_loop_config. {_HOW_TO_RESUME}",
            resume_from_checkpoint=resume_from_checkpoint,
        )
        if not _takes_config(train_loop_per_worker) and train_loop_config:
            logger.warning(
                "train_loop_per_worker has no required argument, so it is not given "
                "train_loop_config."
            )
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = backend_config or BackendConfig()
        check_type(self.backend_config, BackendConfig, "backend_config")
        self.scaling_config = scaling_config or ScalingConfig()
        check_type(self.scaling_config, ScalingConfig, "scaling_config")
        self.run_config = run_config or RunConfig()
        check_type(self.run_config, RunConfig, "run_config")
        self.datasets = _checked_datasets(datasets)
        self.dataset_config = checked_data_config(dataset_config, self.datasets)
        if validation_config is not None:
            check_type(validation_config, ValidationConfig, "validation_config")
        self.validation_config = validation_config

    def fit(self) -> Result:
        """Train, resuming from the run's folder if it exists.

        Raises a TrainingFailedError, whose `fault` says who is to blame, when no restart is left.
        """
        config = self.run_config
        run = TrainRunContext(
            os.urandom(16).hex(),
            config,
            self.train_loop_config,
            self.scaling_config,
            self.backend_config,
            self.dataset_config,
        )
        loop, validation = self._training_loop(), self._validation()
        folder = RunFolder(config.storage_context, config.checkpoint_config)
        with contextlib.closing(folder), janitor(run.run_id), _logging_from(config.logging_config):
            return Controller(run, folder, loop, self.datasets, validation).run()

    @classmethod
    def restore(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises DeprecationWarning, as in Ray."""
        raise DeprecationWarning(f"restore() was removed from Ray Train. {_HOW_TO_RESUME}")

    @classmethod
    def can_restore(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises DeprecationWarning, as in Ray."""
        raise DeprecationWarning(f"can_restore() was removed from Ray Train. {_HOW_TO_RESUME}")

    def _training_loop(self) -> TrainingLoop | ObjectRef[TrainingLoop]:
        function, loop_config = self.train_loop_per_worker, self.train_loop_config
        arguments = ({} if loop_config is None else loop_config,) if _takes_config(function) else ()
        loop = TrainingLoop(function, arguments, self.backend_config.train_func_context)
        session.engine()
        if self.scaling_config.num_workers == 0:
            return loop
        for callback in CallbackManager(self.run_config.callbacks).for_workers:
            _put(callback, f"The callback {type(callback).__name__}")
        return _put(loop, "train_loop_per_worker, with train_loop_config,")

    def _validation(self) -> Validation | None:
        if (config := self.validation_config) is None:
            return None
        function: Callable[..., Any] = functools.partial(
            config.fn, **config.task_config.fn_kwargs or {}
        )
        return Validation(config, _put(function, "The validation function, with its fn_kwargs,"))


def _put(value: T, what: str) -> ObjectRef[T]:
    try:
        return objects.put(value)
    except TypeError as error:
        raise TypeError(f"{what} goes to the workers, so it must be picklable. {error}") from error


@contextlib.contextmanager
def _logging_from(config: LoggingConfig) -> Iterator[None]:
    """The logger is the whole process's, so only this thread's messages are held to the level."""
    least, thread = logging.getLevelName(config.log_level), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return bool(record.thread != thread or record.levelno >= least)

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _takes_config(function: Any) -> bool:
    if not callable(function):
        raise TypeError(f"train_loop_per_worker must be a function, not {function!r}.")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(function) for is_kind in lazy):
        raise TypeError("train_loop_per_worker must be a plain function: no `async`, no `yield`.")
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if required not in ([], positional[:1]):
        raise ValueError(
            "train_loop_per_worker must take train_loop_config as its one positional argument, "
            f"or none, but it requires {[p.name for p in required]}."
        )
    # A decorator's `wrapper(*args, **kwargs)` is given the config, as in Ray.
    return bool(required) or any(p.kind is p.VAR_POSITIONAL for p in parameters)


def _checked_datasets(datasets: Any) -> dict[str, Dataset]:
    if datasets is None:
        return {}
    if not isinstance(datasets, Mapping):
        raise TypeError(
            f'datasets must be a dict such as {{"train": dataset}}, not {type(datasets).__name__}.'
        )
    from sunglint.data import Dataset

    for name, dataset in datasets.items():
        if not isinstance(dataset, Dataset):
            raise TypeError(f"datasets[{name!r}] must be a Dataset, not {type(dataset).__name__}.")
    return dict(datasets)
