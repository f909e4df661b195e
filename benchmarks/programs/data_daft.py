"""The pipelines of data.py, in Daft's native runner."""

import daft
import data_job as job


def rows():
    return daft.read_parquet(f"{job.SOURCE}/*.parquet")


@daft.func.batch(return_dtype=daft.DataType.int64())
def doubled(ids):
    return 2 * ids.to_arrow().to_numpy()


@daft.func.batch(return_dtype=daft.DataType.float64(), batch_size=65_536)
def scored(x, y):
    return job.score(x.to_arrow().to_numpy(), y.to_arrow().to_numpy())


def tiny():
    ids = daft.from_pydict({"id": list(range(1_000))})
    return ids.select(doubled(daft.col("id")).alias("id")).sum("id").to_pydict()["id"][0]


def map_and_write():
    rows().select("id", scored(daft.col("x"), daft.col("y")).alias("score")).write_parquet(job.SINK)


def group():
    return len(rows().groupby("key").mean("x").to_pylist())


def sort_and_write():
    rows().sort("x").write_parquet(job.SINK)


def ingest():
    seen = 0
    for chunk in rows().to_arrow_iter():
        arrays = {name: chunk[name].to_numpy() for name in chunk.column_names}
        for start in range(0, len(chunk), job.BATCH):
            batch = {name: array[start : start + job.BATCH] for name, array in arrays.items()}
            seen += len(batch["x"])
    return seen


job.time_pipelines(tiny, map_and_write, group, sort_and_write, ingest)
