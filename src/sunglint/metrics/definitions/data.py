"""Every metric of Data. Series go by a dataset's name, so that epochs add no new ones."""

from __future__ import annotations

from sunglint.metrics.definition import Definition, Unit

DATASET = "dataset"
OPERATOR = "operator"


def _counter(name: str, unit: Unit, description: str) -> Definition:
    return Definition(f"data_{name}", "counter", unit, description, (DATASET, OPERATOR))


def _gauge(name: str, unit: Unit, description: str) -> Definition:
    return Definition(f"data_{name}", "gauge", unit, description, (DATASET, OPERATOR))


ROWS_IN = _counter("input_rows", "count", "Rows that an operator has taken.")
ROWS_OUT = _counter("output_rows", "count", "Rows that an operator has given.")
BYTES_OUT = _counter("output_bytes", "bytes", "Bytes that an operator has given.")
TASKS_DONE = _counter("tasks_finished", "count", "An operator's finished tasks.")
RETRIES = _counter("task_retries", "count", "Inputs that were tried again.")
BUSY_TIME = _counter("busy_seconds", "seconds", "Time in an operator's finished tasks.")
HELD_BACK_TIME = _counter("held_back_seconds", "seconds", "Time waiting for a reader.")
TASKS_IN_FLIGHT = _gauge("tasks_in_flight", "count", "Tasks submitted and unfinished.")
ACTORS = _gauge("actors", "count", "The size of an operator's pool.")
HELD_BYTES = _gauge("current_bytes", "bytes", "Output that has not been taken yet.")
