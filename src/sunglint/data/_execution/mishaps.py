"""Judges an operator's tasks that went wrong, and tells the user of each."""

from __future__ import annotations

import logging

import pyarrow as pa

from sunglint.data._execution.allocation import Demand
from sunglint.data._execution.errors import explained, gave_up, lacks_its_input, on_files
from sunglint.data._execution.flight import Flight
from sunglint.data._execution.task import failed_stage
from sunglint.data._execution.tolerance import Pardons, tries_again
from sunglint.data._plan.compute import ActorPoolStrategy
from sunglint.data.context import DataContext
from sunglint.exceptions import RayTaskError

logger = logging.getLogger("sunglint.data")


class Mishaps:
    """A method raises where the execution must fail."""

    def __init__(self, demand: Demand, context: DataContext, pardons: Pardons) -> None:
        self._name = demand.name
        self._request = demand.request
        self._on_actors = isinstance(demand.compute, ActorPoolStrategy)
        self._context = context
        self._pardons = pardons
        self._schema: pa.Schema | None = None

    def raised(self, task: Flight, error: RayTaskError, writing_stage: int | None) -> bool:
        """Return whether to try again. If not, the rest of the task's input is dropped."""
        if lacks_its_input(error):
            raise explained(error, self._name) from None  # No retry helps, and no pardon applies.
        task.errors += 1
        files = task.job.files
        what = f"{self._name} raised{on_files(files)}"
        why = f"{type(error.cause).__name__}: {error.cause}"
        if tries_again(error.cause, task.errors, self._request, self._context, self._on_actors):
            logger.warning("%s, and is trying again. %s", what, why)
            return True
        in_write = writing_stage is not None and failed_stage(error.cause) in (None, writing_stage)
        if not in_write and self._pardons.grant():
            logger.warning("%s. max_errored_blocks drops the rest of that input. %s", what, why)
            return False
        if self._context.raise_original_map_exception:
            raise error.cause from explained(error, self._name, files)
        raise explained(error, self._name, files) from None

    def killed_its_worker(self, task: Flight, error: Exception) -> None:
        task.deaths += 1
        files = task.job.files
        if task.deaths > self._request.retries:
            raise gave_up(error, self._name, files, task.deaths) from None
        logger.warning("%s lost a worker%s, and is trying again.", self._name, on_files(files))

    def check_schema(self, task: Flight, schema: pa.Schema) -> None:
        if self._schema is not None and not self._schema.equals(schema):
            old, new = (", ".join(f"{f.name}: {f.type}" for f in s) for s in (self._schema, schema))
            where = on_files(task.job.files)
            logger.warning("%s gave the columns {%s}%s, after {%s}.", self._name, new, where, old)
        self._schema = schema
