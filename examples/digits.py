"""Load handwritten digits, train through a crash, score in batch, and serve the model.

    pip install ".[train,serve]" scikit-learn torch
    python examples/digits.py

With SUNGLINT_ENGINE=ray, it runs on Ray instead.
It needs 2 CPUs, and listens on 127.0.0.1:8000, or on the port that the variable PORT names.
"""

import http.client
import importlib.metadata
import json
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import torch
from pyarrow.csv import ReadOptions

import sunglint as ray
from sunglint import serve, train
from sunglint.train.torch import TorchTrainer, prepare_model

# The UCI digits that scikit-learn ships: 1,797 images of 8 x 8 pixels from 0 to 16, and labels.
DIGITS = importlib.metadata.distribution("scikit-learn").locate_file(
    "sklearn/datasets/data/digits.csv.gz"
)
PIXELS = [f"pixel_{i}" for i in range(64)]
PORT = int(os.environ.get("PORT", "8000"))


def scale(batch):
    image = np.stack([batch[name] for name in PIXELS], axis=1) / 16
    return {"image": image.astype("float32"), "label": batch["label"]}


def make_network():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"))


def train_loop(config):
    """Runs in each worker. After a crash it runs again, and finds the latest checkpoint."""
    torch.manual_seed(0)
    rank = train.get_context().get_world_rank()
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    first_epoch = 0
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1
    model = prepare_model(network)  # Averages the gradients across the workers.
    shard = train.get_dataset_shard("train")

    for epoch in range(first_epoch, config["epochs"]):
        for batch in shard.iter_torch_batches(batch_size=32):
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            if rank == 1 and epoch == config["crash_in_epoch"] and checkpoint is None:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        with tempfile.TemporaryDirectory() as folder:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "epoch": epoch}, Path(folder, "state.pt"))
            saved = train.Checkpoint.from_directory(folder) if rank == 0 else None
            train.report({"epoch": epoch, "loss": loss.item()}, checkpoint=saved)


class Classifier:
    """Loads the model once, then labels batches of images."""

    def __init__(self, checkpoint):
        self.network = make_network()
        self.network.load_state_dict(load(checkpoint)["network"])

    def __call__(self, batch):
        with torch.no_grad():
            scores = self.network(torch.tensor(batch["image"]))
        return {**batch, "predicted": scores.argmax(dim=1).numpy()}


@serve.deployment
class DigitService:
    def __init__(self, checkpoint):
        self.classifier = Classifier(checkpoint)

    async def __call__(self, request):
        image = (await request.json())["image"]
        return {"digit": int(self.classifier({"image": [image]})["predicted"][0])}


with tempfile.TemporaryDirectory() as workspace:
    # 1. Read the file, scale it, and hold out a fifth.
    rows = ray.data.read_csv(DIGITS, read_options=ReadOptions(column_names=[*PIXELS, "label"]))
    training, held_out = rows.map_batches(scale).train_test_split(0.2, shuffle=True, seed=0)

    # 2. Train on two workers. One is killed midway, and the run recovers.
    result = TorchTrainer(
        train_loop,
        train_loop_config={"epochs": 20, "crash_in_epoch": 10},
        datasets={"train": training},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="digits",
            storage_path=workspace,
            failure_config=train.FailureConfig(max_failures=1),
        ),
    ).fit()
    print("Timeline:", *result.timeline, sep="\n  ")

    # 3. Score the held-out rows into Parquet, and read that back.
    scored = held_out.map_batches(Classifier, fn_constructor_args=[result.checkpoint])
    scored.write_parquet(f"{workspace}/predictions")
    predictions = ray.data.read_parquet(f"{workspace}/predictions").take_all()
    correct = sum(row["predicted"] == row["label"] for row in predictions)
    print(f"Held-out accuracy: {correct / len(predictions):.1%} ({correct} of {len(predictions)})")

    # 4. Serve the model, and classify one held-out digit over HTTP.
    serve.start(http_options={"port": PORT})
    serve.run(DigitService.bind(result.checkpoint))
    [sample] = held_out.take(1)
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
    connection.request("POST", "/", json.dumps({"image": sample["image"].tolist()}))
    print(f"HTTP reply for a handwritten {sample['label']}: {json.load(connection.getresponse())}")
    connection.close()
    serve.shutdown()
