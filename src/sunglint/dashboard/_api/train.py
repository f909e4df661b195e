"""The routes for training runs."""

from __future__ import annotations

from collections.abc import Callable

from sunglint.dashboard._api.parameters import ApiError, Limit, Offset
from sunglint.dashboard._libraries import training
from sunglint.history.reader import History, Row


def runs(history: History, *, limit: Limit = 100, offset: Offset = 0) -> Row:
    return training.list_runs(history, limit, offset)


def run(history: History, *, id: str, metric: str | None = None) -> Row:
    if (found := training.describe_run(history, id, metric)) is None:
        raise ApiError(404, f"There is no training run {id!r} in {history.name}.")
    if metric is not None and all(each["name"] != metric for each in found["metrics"]):
        raise ApiError(404, f"This run has reported no number named {metric!r}.")
    return found


ROUTES: dict[str, Callable[..., Row]] = {"/train": runs, "/train/run": run}
