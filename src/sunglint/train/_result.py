"""What a run leaves."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from sunglint.core.storage.location import Location
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._storage.catalog import StoredCheckpoint, observe_checkpoints
from sunglint.train._storage.metric_values import Metrics, flatten, merit, score
from sunglint.train._storage.story import Story, TimelineEntry

if TYPE_CHECKING:
    from sunglint.train._storage.run_folder import RunFolder


class _Table:
    """Makes `metrics_dataframe` at its first use, so that only its users need pandas."""

    def __get__(self, result: Result | None, owner: type) -> Any:
        if result is None:
            return self
        if result.best_checkpoints and vars(result).get("_table") is None:
            try:
                import pandas
            except ModuleNotFoundError:
                raise ModuleNotFoundError(
                    "metrics_dataframe needs pandas. Install it with: pip install pandas",
                    name="pandas",
                ) from None
            self.__set__(result, pandas.DataFrame([row for _, row in result.best_checkpoints]))
        return vars(result).get("_table")

    def __set__(self, result: Result, table: Any) -> None:
        vars(result)["_table"] = None if table is self else table


@dataclass
class Result:
    """What `fit()` returns, and what `from_path` reads from a run's folder."""

    metrics: Metrics | None
    """Rank 0's, from the latest checkpoint's report; with no checkpoint, from the last report."""
    checkpoint: Checkpoint | None
    """The latest."""
    error: Exception | None
    """None, since `fit()` raises its error. A callback's `after_controller_finish` gets it here."""
    path: str
    """The run's folder, as a path on `filesystem`."""
    metrics_dataframe: Any = field(default=_Table(), repr=False, compare=False)
    """A pandas DataFrame with a row for each of `best_checkpoints`, or None without any."""
    best_checkpoints: list[tuple[Checkpoint, Metrics]] = field(default_factory=list, repr=False)
    """The kept checkpoints, worst first; without a score, oldest first."""
    _storage_filesystem: Any = field(default=None, repr=False)
    return_value: Any = None
    """What rank 0's training loop returned."""
    timeline: list[TimelineEntry] = field(default_factory=list, repr=False)
    """Each state that the run entered, with `at`, `state`, `attempt`, `reason` and `fault`."""
    dropped_rows: dict[str, int] = field(default_factory=dict, repr=False)
    """By dataset, the rows left out over all epochs so that the ranks got equal shares."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Result:
        """Read a run's folder, whether the run finished, failed, was killed or is still going.

        `path` is a local path, a URI, or a path on `storage_filesystem`.
        """
        folder = Location.parse(path, storage_filesystem)
        return make_result(folder, observe_checkpoints(folder), Story.observe(folder))

    @property
    def filesystem(self) -> Any:
        """The pyarrow filesystem that holds `path`."""
        return Location(self.path, self._storage_filesystem).filesystem

    @property
    def config(self) -> NoReturn:
        """Removed, as in Ray."""
        raise DeprecationWarning(
            "Result.config is gone. Keep train_loop_config yourself, or report it as metrics."
        )

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """The kept checkpoint with the "min" or "max" of `metric`. NaN is never the best."""
        if mode not in ("max", "min"):
            raise ValueError(f'mode must be "max" or "min", not {mode!r}.')
        if not self.best_checkpoints:
            raise RuntimeError("The run has no checkpoints.")
        scored = [each for each in self.best_checkpoints if score(each[1], metric) is not None]
        if not scored:
            names = sorted({name for _, each in self.best_checkpoints for name in flatten(each)})
            raise RuntimeError(f"No checkpoint has a number named {metric!r}. They have {names}.")
        return max(scored, key=lambda each: merit(each[1], metric, mode))[0]


def make_result(
    folder: Location, stored: list[StoredCheckpoint], story: Story, return_value: Any = None
) -> Result:
    pairs = {entry.number: (checkpoint, entry.metrics) for entry, checkpoint in stored}
    checkpoint, metrics = pairs[max(pairs)] if pairs else (None, story.last_metrics)
    return Result(
        metrics,
        checkpoint,
        None,
        folder.path,
        best_checkpoints=list(pairs.values()),
        _storage_filesystem=folder.remote,
        return_value=return_value,
        timeline=story.timeline,
        dropped_rows=dict(story.dropped_rows),
    )


def result_of(folder: RunFolder, story: Story, return_value: Any = None) -> Result:
    return make_result(folder.storage.folder, folder.checkpoints, story, return_value)
