"""A map and a sort over 4 GB, with a budget of 256 MB."""

import data_job as job
import measure
import ray

FILES = 125


def shifted(batch):
    return {**batch, "x": batch["x"] + 1}


job.write_input(job.SOURCE, FILES, job.ROWS_A_FILE)
ray.init(num_cpus=measure.CPUS)
options = ray.data.DataContext.get_current().execution_options
options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=256e6)
rows = ray.data.read_parquet(job.SOURCE)
figures = {}
for name, dataset in {"map": rows.map_batches(shifted), "sort": rows.sort("x")}.items():
    measure.new_folder(job.SINK)
    with measure.PeakMemory() as peak:
        figures[f"{name}_s"] = measure.seconds(dataset.write_parquet, job.SINK)
    figures[f"{name}_mb"] = peak.bytes / 1e6
    assert job.rows_written() == FILES * job.ROWS_A_FILE
measure.report(**figures)
