"""Train's part: one run, which reads a shuffled dataset and stores a checkpoint at every step."""

import itertools
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from sunglint import data, train
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from tests.faults.loading import check_once_each
from tests.faults.notes import in_role, note, take_role
from tests.faults.programs import Lane, Runner
from tests.faults.promises import Broken

RANKS, BATCH, STEPS_IN_AN_EPOCH = 2, 8, 4
ROWS = RANKS * BATCH * STEPS_IN_AN_EPOCH


def decode(batch):
    with in_role("task worker"):
        time.sleep(0.02)
        return batch


def loop(config):
    """Each rank saves the rows that it has had, so a wrong or partial checkpoint cannot pass."""
    take_role("train worker")
    rank = train.get_context().get_world_rank()
    state = {"step": 0, "epoch": 0, "rows": [], "place": None}
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = json.loads(Path(folder, f"rank-{rank}.json").read_text())
    note("resumed", step=state["step"])
    shard = train.get_dataset_shard("train", state_dict=state["place"])
    for epoch in itertools.count(state["epoch"]):
        for batch in shard.iter_batches(batch_size=BATCH):
            state["step"] += 1
            state["rows"] += batch["id"].tolist()
            state |= {"epoch": epoch, "place": shard.state_dict()}
            with tempfile.TemporaryDirectory(dir=config["scratch"]) as folder:
                Path(folder, f"rank-{rank}.json").write_text(json.dumps(state))
                train.report({"step": state["step"]}, train.Checkpoint.from_directory(folder))
            note("reported", step=state["step"])
            time.sleep(0.03)
        note("epoch", epoch=epoch, rank=rank, rows=state["rows"])
        state["rows"] = []
        if train.collective.broadcast_from_rank_zero(config["stop"].exists()):
            return


def fit(storage, config):
    rows = data.range(ROWS, override_num_blocks=4).map_batches(decode, max_retries=-1)
    result = DataParallelTrainer(
        loop,
        train_loop_config=config,
        datasets={"train": rows.random_shuffle(seed=0)},
        scaling_config=train.ScalingConfig(num_workers=RANKS),
        run_config=train.RunConfig(
            "run",
            storage,
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    return result.metrics["step"]


class Ledger:
    """Checks the workers' notes, in the order in which they were written."""

    def __init__(self):
        self.reported = self.attempts = 0
        self._epochs = defaultdict(dict)

    def hear(self, note):
        if note["kind"] == "reported":
            self.reported = max(self.reported, note["step"])
        elif note["kind"] == "resumed":
            self.attempts += 1
            self.check_kept(note["step"])
        elif note["kind"] == "epoch":
            ranks = self._epochs[note["epoch"]]
            if ranks.setdefault(note["rank"], note["rows"]) != note["rows"]:
                raise Broken(f"Epoch {note['epoch']} gave other rows after a restart.")
            if len(ranks) == RANKS:
                self._check_epoch(note["epoch"])

    def check_kept(self, step):
        if step < self.reported:
            raise Broken(f"Step {self.reported} was reported, and the checkpoint is of {step}.")

    def check_end(self, step):
        self.check_kept(step)
        for epoch in range(step // STEPS_IN_AN_EPOCH):
            self._check_epoch(epoch)

    def _check_epoch(self, epoch):
        ids = [row for rows in self._epochs[epoch].values() for row in rows]
        check_once_each(ids, ROWS, f"Epoch {epoch}")


class Training:
    def __init__(self, scene):
        self._scene, self._ledger = scene, Ledger()
        self._config = {"scratch": scene.folder / "scratch", "stop": scene.stop_file}
        self._config["scratch"].mkdir()
        self._runner = Runner("Train driver", scene.log, scene.head_id, scene.excuses)
        self.lanes = [Lane("Train", self._work)]
        scene.listeners.append(self._ledger.hear)

    def progress(self):
        # More steps than a rank could take on the rows that it has fetched already.
        return {"Train has finished no epoch": (self._ledger.reported, STEPS_IN_AN_EPOCH + 1)}

    def _work(self):
        self._last_step = self._runner.finish(fit, self._scene.disk, self._config)
        self._runner.close()

    def finish(self):
        self._ledger.check_end(self._last_step)
        folder = self._scene.disk / "run"
        result = train.Result.from_path(folder)
        self._ledger.check_kept(result.metrics["step"])
        kept = {Path(checkpoint.path) for checkpoint, _ in result.best_checkpoints}
        if (stored := {file.parent for file in folder.rglob("rank-*.json")}) != kept:
            raise Broken(f"The run's index has {sorted(kept)}, and its folder {sorted(stored)}.")
        return f"{self._last_step:,} checkpoints in {self._ledger.attempts // RANKS:,} attempts"
