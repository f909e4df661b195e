"""Whether a row, or a small file, costs more when there are ten times as many."""

import data_job as job
import measure
import ray


def scored(batch):
    return {"id": batch["id"], "score": job.score(batch["x"], batch["y"])}


def seconds_to_write(dataset, rows):
    measure.new_folder(job.SINK)
    seconds = measure.seconds(dataset.write_parquet, job.SINK)
    assert job.rows_written() == rows
    return seconds


def map_and_sort_seconds(files, rows_a_file):
    job.write_input(job.SOURCE, files, rows_a_file)
    mapped = ray.data.read_parquet(job.SOURCE).map_batches(scored)
    ordered = ray.data.read_parquet(job.SOURCE).sort("x")
    return [seconds_to_write(dataset, files * rows_a_file) for dataset in (mapped, ordered)]


ray.init(num_cpus=measure.CPUS)
map_and_sort_seconds(2, job.ROWS_A_FILE)
few_rows, many_rows = (map_and_sort_seconds(files, job.ROWS_A_FILE) for files in (6, 60))
few, many = measure.scaled(1_000), measure.scaled(10_000)
few_files, many_files = (map_and_sort_seconds(files, 100) for files in (few, many))
measure.report(
    map_growth=many_rows[0] / few_rows[0],
    sort_growth=many_rows[1] / few_rows[1],
    few_files_ms=1000 * few_files[0] / few,
    many_files_ms=1000 * many_files[0] / many,
)
