"""The job of inference.py, as a loop in each of two processes."""

import multiprocessing
from pathlib import Path

import inference_job as job
import measure
import numpy as np


def classify_share(share):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch
    from PIL import Image

    torch.set_num_threads(1)
    classifier, size = job.Classifier(), (job.SIDE, job.SIDE)
    paths = sorted(map(str, Path(job.SOURCE).iterdir()))[share :: measure.CPUS]
    labels = []
    for start in range(0, len(paths), job.BATCH):
        photos = (Image.open(path).convert("RGB") for path in paths[start : start + job.BATCH])
        images = np.stack([photo.resize(size, Image.Resampling.BILINEAR) for photo in photos])
        labels += classifier(images).tolist()
    pq.write_table(pa.table({"path": paths, "label": labels}), f"{job.SINK}/{share}.parquet")


def classify_all():
    with multiprocessing.get_context("fork").Pool(measure.CPUS) as pool:
        pool.map(classify_share, range(measure.CPUS), chunksize=1)


job.time_inference(classify_all)
