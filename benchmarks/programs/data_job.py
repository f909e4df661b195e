"""What the contenders of the `data` workload share: the input, the function, and the checks."""

import shutil

import measure
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

FILES, ROWS_A_FILE = 20, measure.scaled(1_000_000)
ROWS, KEYS = FILES * ROWS_A_FILE, measure.scaled(10_000)
SOURCE, SINK = "in", "out"
BATCH = 1_024


def write_input(folder, files, rows_a_file):
    """Four columns of 8 bytes."""
    measure.new_folder(folder)
    for number in range(files):
        random = np.random.default_rng(number)
        columns = {
            "id": np.arange(rows_a_file) + number * rows_a_file,
            "key": random.integers(KEYS, size=rows_a_file),
            "x": random.random(rows_a_file),
            "y": random.random(rows_a_file),
        }
        pq.write_table(pa.table(columns), f"{folder}/{number:05}.parquet")


def score(x, y):
    return np.tanh(3 * x + y)


def rows_written():
    return pyarrow.dataset.dataset(SINK).count_rows()


def time_pipelines(tiny, map_and_write, group, sort_and_write, ingest):
    """`tiny` returns a sum, `group` its number of groups, and `ingest` the rows that it saw."""
    write_input(SOURCE, FILES, ROWS_A_FILE)
    tiny()
    figures = {}
    for name, pipeline, expected in [
        ("tiny_s", tiny, 999_000),
        ("map_s", map_and_write, ROWS),
        ("group_s", group, KEYS),
        ("sort_s", sort_and_write, ROWS),
        ("ingest_s", ingest, ROWS),
    ]:
        measure.new_folder(SINK)
        figures[name], answer = measure.timed(pipeline)
        assert (rows_written() if answer is None else answer) == expected, name
    shutil.rmtree(SINK)
    measure.report(**figures)
