"""Data's part: rounds of a shuffle, and then a checkpointed read-map-write through a pool."""

import itertools
import shutil
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sunglint import data
from sunglint.data._sharing.membership import JOIN_AFTER_S
from sunglint.data.checkpoint import CheckpointConfig
from tests.faults.notes import in_role, take_role
from tests.faults.programs import Lane, Runner
from tests.faults.promises import Broken

FILES, ROWS_IN_A_FILE = 6, 20_000
"""A block is large enough to go to shared memory."""
ROWS = FILES * ROWS_IN_A_FILE
WORK_S = 0.04


def double(batch, first_row_s=0.0):
    with in_role("task worker"):
        time.sleep(WORK_S + first_row_s * (0 in batch["id"]))
        return {**batch, "value": batch["value"] * 2}


class AddOne:
    def __init__(self):
        take_role("pool actor")

    def __call__(self, batch):
        time.sleep(WORK_S)
        return {**batch, "value": batch["value"] + 1}


def shuffle(source, out, seed):
    # Only a dataset that lasts starts the sharing coordinator, which the faults need too.
    delay_s = JOIN_AFTER_S if seed % 4 == 0 else 0.0
    rows = data.read_parquet(source, override_num_blocks=FILES)
    rows = rows.map_batches(double, fn_args=[delay_s], max_retries=-1)
    rows.random_shuffle(seed=seed).write_parquet(out, mode="overwrite")


def convert(source, out, progress, actors):
    rows = data.read_parquet(source, override_num_blocks=FILES).map_batches(double, max_retries=-1)
    rows = rows.map_batches(AddOne, concurrency=actors, num_cpus=0.5, max_task_retries=-1)
    # Kept, since a job that is killed as it returns is run again.
    rows.context.checkpoint_config = CheckpointConfig(
        "id", progress, delete_checkpoint_on_success=False
    )
    rows.write_parquet(out)


def check_once_each(ids, count, what):
    if not np.array_equal(np.sort(ids), np.arange(count)):
        seen, wanted = Counter(np.asarray(ids).tolist()), Counter(range(count))
        raise Broken(
            f"{what} lost {(wanted - seen).total()} rows and repeated {(seen - wanted).total()}."
        )


def check_output(folder, count, value_of):
    files = sorted(folder.glob("[!._]*.parquet"))
    # A write that dies as it makes or removes its hidden folder leaves that, but no rows.
    others = {path for path in folder.rglob("*") if path.is_file()} - set(files)
    if litter := [path for path in others if path.stat().st_size and path.name[0] != "."]:
        raise Broken(f"A finished write left {litter}.")
    table = pa.concat_tables(pq.ParquetFile(file).read() for file in files)
    ids = table["id"].to_numpy()
    check_once_each(ids, count, f"The write to {folder}")
    if not np.array_equal(table["value"].to_numpy(), value_of(ids)):
        raise Broken(f"The write to {folder} has wrong values.")


class Loading:
    def __init__(self, scene):
        self.writes = 0
        self._scene, self._source = scene, scene.folder / "rows"
        self._actors = 1 if scene.engine == "ray" else 2  # There each takes seconds to start.
        self._source.mkdir()
        for number, ids in enumerate(np.split(np.arange(ROWS), FILES)):
            pq.write_table(pa.table({"id": ids, "value": ids}), self._source / f"{number}.parquet")
        self._runner = Runner("Data driver", scene.log, scene.head_id, scene.excuses)
        self.lanes = [Lane("Data", self._work)]

    def progress(self):
        return {"Data has finished no write": (self.writes, 1)}

    def _work(self):
        for number in itertools.takewhile(self._scene.goes_on, itertools.count()):
            folder = self._scene.disk / f"round-{number}"
            shuffled, out = folder / "shuffled", folder / "out"
            self._runner.finish(shuffle, self._source, shuffled, number)
            check_output(shuffled, ROWS, lambda ids: ids * 2)
            self.writes += 1
            self._runner.finish(convert, shuffled, out, folder / "progress", self._actors)
            check_output(out, ROWS, lambda ids: ids * 4 + 1)
            self.writes += 1
            shutil.rmtree(folder)
        self._runner.close()

    def finish(self):
        return f"{self.writes:,} writes of {ROWS:,} rows"
