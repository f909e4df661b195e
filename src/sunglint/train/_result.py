"""What a run leaves."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from sunglint.train import _files
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._journal import Story, TimelineEntry
from sunglint.train._metrics import Metrics, flatten, merit, score
from sunglint.train._run_folder import INDEX, StoredCheckpoint, read_index


@dataclass
class Result:
    metrics: Metrics | None
    """Rank 0's, from the latest checkpoint's report; with no checkpoint, from the last report."""
    checkpoint: Checkpoint | None
    """The latest."""
    error: Exception | None
    """None, since `fit()` raises its error."""
    path: str
    best_checkpoints: list[tuple[Checkpoint, Metrics]] = field(default_factory=list, repr=False)
    """The kept checkpoints, worst first; without a score, oldest first."""
    return_value: Any = None
    """What rank 0's training loop returned."""
    timeline: list[TimelineEntry] = field(default_factory=list, repr=False)
    """Each state that the run entered, with `at`, `state`, `attempt` and `reason`."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Result:
        """Read a run's folder, whether the run finished, failed, was killed or is still going."""
        _files.check_filesystem(storage_filesystem, "storage_filesystem")
        folder = _files.local_path(path, "path")
        if not os.path.exists(os.path.join(folder, INDEX)):
            raise FileNotFoundError(
                f"{folder} is not a run's folder: it has no {INDEX}. "
                "A run's folder is RunConfig's storage_path, followed by its name."
            )
        return make_result(folder, read_index(folder), Story.read(folder))

    @property
    def filesystem(self) -> Any:
        """The pyarrow filesystem that holds `path`."""
        return _files.local_filesystem()

    @property
    def metrics_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each of `best_checkpoints`, or None without any."""
        if not self.best_checkpoints:
            return None
        try:
            import pandas
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                "metrics_dataframe needs pandas. Install it with: pip install pandas", name="pandas"
            ) from None
        return pandas.DataFrame([metrics for _, metrics in self.best_checkpoints])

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
    folder: str, stored: list[StoredCheckpoint], story: Story, return_value: Any = None
) -> Result:
    pairs = {entry.number: (Checkpoint(path), entry.metrics) for entry, path in stored}
    checkpoint, metrics = pairs[max(pairs)] if pairs else (None, story.last_metrics)
    return Result(
        metrics, checkpoint, None, folder, list(pairs.values()), return_value, story.timeline
    )
