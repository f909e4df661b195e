"""Divide a cluster by node label, and see that each kind of work stays in its part.

    pip install ".[train]"
    python examples/subclusters.py

With SUNGLINT_ENGINE=ray, it runs on Ray instead.
The four nodes are parts of this machine. On a real cluster, give the labels to `ray start`.
"""

import tempfile
from pathlib import Path

import numpy as np

import sunglint as ray
from sunglint import train
from sunglint.cluster_utils import Cluster
from sunglint.train.data_parallel_trainer import DataParallelTrainer

TRAINING = {"ray-subcluster": "training"}
VALIDATION = {"ray-subcluster": "validation"}
INFERENCE = {"ray-subcluster": "inference"}


def here():
    """The subcluster of the node that runs the caller, and its kind if it has one."""
    labels = ray.get_runtime_context().get_node_labels()
    return "/".join(labels[key] for key in ("ray-subcluster", "kind") if key in labels)


def make_points(batch):
    """Points on the line y = 3x, each marked with where it was made."""
    x = batch["id"] % 10 / 10
    return {"x": x, "y": 3 * x, "made_on": [here()] * len(x)}


def train_loop():
    slope, ingest = 0.0, set()
    for epoch in range(3):
        for batch in train.get_dataset_shard("train").iter_batches(batch_size=50):
            slope -= np.mean((slope * batch["x"] - batch["y"]) * batch["x"])
            ingest.update(batch["made_on"])
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "slope.npy"), slope)
            # This returns once the checkpoint is stored. Training does not wait for its score.
            train.report({"epoch": epoch}, train.Checkpoint(folder), validation=True)
    return {"worker": {here()}, "ingest": ingest}


def validate(checkpoint):
    """Its dataset names no selector, and still cannot leave the validation's subcluster."""
    with checkpoint.as_directory() as folder:
        slope = np.load(Path(folder, "slope.npy"))
    points = ray.data.range(100).map_batches(make_points).take_batch(100)
    error = np.abs(slope * points["x"] - points["y"]).mean()
    return {"error": error, "ran_on": sorted({here(), *points["made_on"]})}


def train_and_validate(storage):
    result = DataParallelTrainer(
        train_loop,
        datasets={"train": ray.data.range(400).map_batches(make_points)},
        dataset_config=train.DataConfig(
            execution_options=ray.data.ExecutionOptions(label_selector=TRAINING)
        ),
        scaling_config=train.ScalingConfig(label_selector=TRAINING),
        validation_config=train.ValidationConfig(
            validate, ray_remote_kwargs={"label_selector": VALIDATION}
        ),
        run_config=train.RunConfig(
            "line", storage, checkpoint_config=train.CheckpointConfig(2, "error", "min")
        ),
    ).fit()
    for work, places in result.return_value.items():
        show(work, places)
    show("validation", result.metrics["ran_on"])
    for _, metrics in result.best_checkpoints:
        print(f"kept epoch {metrics['epoch']}, with an error of {metrics['error']:.4f}")


def decode(batch):
    images = np.ones((len(batch["id"]), 256, 256), "float32")  # Large here, and small afterwards.
    return {"thumbnail": images[:, ::32, ::32].copy(), "decoded_on": [here()] * len(images)}


class Model:
    def __call__(self, batch):
        scores = batch.pop("thumbnail").mean(axis=(1, 2))
        return {**batch, "score": scores, "scored_on": [here()] * len(scores)}


def decode_and_score():
    """Each operator's selector narrows the dataset's, so decoding cannot crowd the model."""
    images = ray.data.range(256)
    images.context.execution_options.label_selector = INFERENCE
    rows = (
        images.map_batches(decode, batch_size=64, memory=200e6, label_selector={"kind": "memory"})
        .map_batches(Model, concurrency=1, label_selector={"kind": "model"})
        .take_all()
    )
    show("decoding", {row["decoded_on"] for row in rows})
    show("scoring", {row["scored_on"] for row in rows})


def show(work, places):
    print(f"{work} ran on: {', '.join(sorted(places))}")


if __name__ == "__main__":
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
    try:
        cluster.add_node(num_cpus=2, labels=TRAINING)
        cluster.add_node(num_cpus=1, labels=VALIDATION)
        cluster.add_node(num_cpus=2, memory=400e6, labels={**INFERENCE, "kind": "memory"})
        cluster.add_node(num_cpus=1, labels={**INFERENCE, "kind": "model"})
        ray.init(address=cluster.address)
        with tempfile.TemporaryDirectory() as storage:
            train_and_validate(storage)
        decode_and_score()
    finally:
        ray.shutdown()
        cluster.shutdown()
