"""The routes for datasets' executions."""

from __future__ import annotations

from collections.abc import Callable

from sunglint.dashboard._api.parameters import ApiError, Limit, Offset
from sunglint.dashboard._libraries import datasets
from sunglint.history.reader import History, Row


def executions(history: History, *, limit: Limit = 100, offset: Offset = 0) -> Row:
    return datasets.list_executions(history, limit, offset)


def execution(history: History, *, id: str) -> Row:
    if (found := datasets.describe_execution(history, id)) is None:
        raise ApiError(404, f"There is no dataset {id!r} in {history.name}.")
    return found


ROUTES: dict[str, Callable[..., Row]] = {"/data": executions, "/data/dataset": execution}
