"""The pipelines of data.py, in Polars' streaming engine."""

import data_job as job
import polars as pl


def rows():
    return pl.scan_parquet(f"{job.SOURCE}/*.parquet")


def tiny():
    doubled = pl.col("id").map_batches(lambda ids: 2 * ids.to_numpy(), pl.Int64)
    return pl.LazyFrame({"id": range(1_000)}).select(doubled.sum()).collect().item()


def map_and_write():
    def scored(columns):
        return pl.Series(job.score(*(column.to_numpy() for column in columns)))

    score = pl.map_batches(["x", "y"], scored, pl.Float64, is_elementwise=True)
    rows().select("id", score=score).sink_parquet(f"{job.SINK}/0.parquet", compression="snappy")


def group():
    return len(rows().group_by("key").agg(pl.mean("x")).collect(engine="streaming").to_dicts())


def sort_and_write():
    rows().sort("x").sink_parquet(f"{job.SINK}/0.parquet", compression="snappy")


def ingest():
    seen = 0
    for chunk in rows().collect_batches():
        arrays = {column.name: column.to_numpy() for column in chunk}
        for start in range(0, len(chunk), job.BATCH):
            batch = {name: array[start : start + job.BATCH] for name, array in arrays.items()}
            seen += len(batch["x"])
    return seen


job.time_pipelines(tiny, map_and_write, group, sort_and_write, ingest)
