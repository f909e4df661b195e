"""Four pipelines over 20,000,000 rows of Parquet, and a tiny one."""

import data_job as job
import measure
import ray


def tiny():
    return ray.data.range(1_000).map_batches(lambda batch: {"id": 2 * batch["id"]}).sum("id")


def map_and_write():
    def scored(batch):
        return {"id": batch["id"], "score": job.score(batch["x"], batch["y"])}

    ray.data.read_parquet(job.SOURCE).map_batches(scored, batch_size=65_536).write_parquet(job.SINK)


def group():
    return len(ray.data.read_parquet(job.SOURCE).groupby("key").mean("x").take_all())


def sort_and_write():
    ray.data.read_parquet(job.SOURCE).sort("x").write_parquet(job.SINK)


def ingest():
    batches = ray.data.read_parquet(job.SOURCE).iter_batches(batch_size=job.BATCH)
    return sum(len(batch["x"]) for batch in batches)


ray.init(num_cpus=measure.CPUS)
job.time_pipelines(tiny, map_and_write, group, sort_and_write, ingest)
