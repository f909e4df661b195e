"""What XGBoost and LightGBM share: the report callback's work, and the trainers' defaults."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from sunglint import train
from sunglint.core.arguments import check_count, check_type
from sunglint.core.spelling import suggestion
from sunglint.train._config import check_flag, removed
from sunglint.train.data_parallel_trainer import DataParallelTrainer

LOOPBACK = "127.0.0.1"

Scores: TypeAlias = dict[str, Any]
"""One round's results, under names such as "valid-rmse"."""
Choice: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
Postprocess: TypeAlias = Callable[[Scores], Scores] | None


class BoostingTrainer(DataParallelTrainer):
    """The base of both trainers."""

    def __init__(self, loop: Any, legacy: Mapping[str, Any], **arguments: Any) -> None:
        removed(
            type(self).__name__,
            "Pass a train_loop_per_worker that calls the library's train(), as in "
            "docs/frameworks.md.",
            **legacy,
        )
        if arguments["dataset_config"] is None:
            # Ranks meet once a round, not once a batch, so their shards need not be equal.
            arguments["dataset_config"] = train.DataConfig(keep_all_rows="all")
        super().__init__(loop, **arguments)

    @classmethod
    def get_model(cls, checkpoint: train.Checkpoint) -> NoReturn:
        """Raises DeprecationWarning, as in Ray."""
        raise DeprecationWarning(
            f"{cls.__name__}.get_model() was removed from Ray Train. "
            "Use RayTrainReportCallback.get_model(checkpoint)."
        )


class Reporter:
    """Reports a round's scores, with rank 0's model where a checkpoint is due."""

    def __init__(
        self,
        metrics: Choice,
        filename: str,
        frequency: int,
        checkpoint_at_end: bool,
        results_postprocessing_fn: Postprocess,
    ) -> None:
        check_type(filename, str, "filename")
        if not filename or os.path.basename(filename) != filename:
            raise ValueError(f"filename must be a file's name, with no folder, not {filename!r}.")
        if results_postprocessing_fn is not None and not callable(results_postprocessing_fn):
            raise TypeError(
                f"results_postprocessing_fn must be a function, not {results_postprocessing_fn!r}."
            )
        self.frequency = check_count(frequency, "frequency", 0)
        self.at_end = check_flag(checkpoint_at_end, "checkpoint_at_end")
        self._sources = _sources(metrics)
        self._filename = filename
        self._postprocess = results_postprocessing_fn

    def is_due(self, rounds: int) -> bool:
        """`rounds` counts all of the model's, so a resumed run keeps the rhythm."""
        return self.frequency > 0 and rounds % self.frequency == 0

    def report(self, scores: Scores | None, model: Any = None) -> None:
        """`scores` is None if no round has run. With `model`, this is a checkpoint."""
        metrics = {} if scores is None else self._metrics(scores)
        if model is None or train.get_context().get_world_rank() != 0:
            train.report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            model.save_model(os.path.join(folder, self._filename))
            train.report(metrics, train.Checkpoint.from_directory(folder))

    def _metrics(self, scores: Scores) -> Scores:
        for source in self._sources.values():
            if source not in scores:
                raise ValueError(
                    f"RayTrainReportCallback's metrics name {source!r}, and the round's results "
                    f"are {list(scores)}. {suggestion(source, list(scores))}".rstrip()
                )
        chosen = {name: scores[source] for name, source in self._sources.items()} or dict(scores)
        return self._postprocess(chosen) if self._postprocess else chosen


def _sources(metrics: Choice) -> dict[str, str]:
    """The library's name for each metric to report. Empty stands for all."""
    given = [metrics] if isinstance(metrics, str) else metrics or ()
    if isinstance(given, Mapping | list | tuple | set):
        pairs = list(given.items() if isinstance(given, Mapping) else ((n, n) for n in given))
        if all(isinstance(source, str) for _, source in pairs):
            return dict(pairs)
    raise TypeError(f"metrics must be a name, or a list or dict of names, not {metrics!r}.")


@contextlib.contextmanager
def model_file(checkpoint: train.Checkpoint, filename: str) -> Iterator[str]:
    """Give the local path of a checkpoint's model."""
    check_type(checkpoint, train.Checkpoint, "checkpoint")
    with checkpoint.as_directory() as folder:
        if not os.path.isfile(path := os.path.join(folder, filename)):
            raise FileNotFoundError(
                f"The checkpoint {checkpoint.path} has no {filename!r}, but "
                f"{sorted(os.listdir(folder))}. Pass the filename that the callback was given."
            )
        yield path
