"""Classifies a folder of JPEG files with ResNet-18, on a pool of two actors."""

import inference_job as job
import measure
import ray


class Label:
    def __init__(self):
        self.classifier = job.Classifier()

    def __call__(self, batch):
        return {"path": batch["path"], "label": self.classifier(batch["image"])}


def classify_all():
    ray.init(num_cpus=measure.CPUS)
    size = (job.SIDE, job.SIDE)
    photos = ray.data.read_images(job.SOURCE, size=size, mode="RGB", include_paths=True)
    # With a whole CPU each, Ray's two actors leave none for reading, and it waits for ever.
    labels = photos.map_batches(Label, batch_size=job.BATCH, concurrency=2, num_cpus=0.5)
    labels.write_parquet(job.SINK)


job.time_inference(classify_all)
