"""Datasets in a training run: how they are shared out, and how a restart goes on with them."""

import json
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

import sunglint
from sunglint import data, train
from sunglint.data import ExecutionOptions, RandomSeedConfig
from sunglint.train import Checkpoint, DataConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util.state import list_actors

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
"""Each attempt takes Ray many seconds, and these do nothing that differs by engine."""


def ids(iterator):
    return [row["id"] for row in iterator.iter_rows()]


def by_rank(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_datasets_are_split_equally_or_completely_or_not_at_all(shared_session, fit, tmp_path):
    def loop():
        seen = {name: ids(train.get_dataset_shard(name)) for name in ("train", "val", "all")}
        seen["again"] = ids(shard := train.get_dataset_shard("train"))
        seen["whole"] = ids(train.get_dataset_shard("train", split=False))
        with pytest.raises(RuntimeError, match="Pass state_dict once"):
            train.get_dataset_shard("train", state_dict=shard.state_dict())
        (tmp_path / f"{train.get_context().get_world_rank()}.json").write_text(json.dumps(seen))

    dataset = data.range(7, override_num_blocks=2).map(lambda row: row)
    result = fit(
        loop,
        scaling={"resources_per_worker": {"CPU": 2}},  # Every CPU.
        datasets=dict.fromkeys(("train", "val", "all"), dataset),
        dataset_config=DataConfig(["train", "val"], keep_all_rows=["val"]),
    )
    whole = {"all": list(range(7)), "whole": list(range(7))}
    assert by_rank(tmp_path) == [
        {"train": [0, 1, 2], "again": [0, 1, 2], "val": [0, 1, 2, 6], **whole},
        {"train": [3, 4, 5], "again": [3, 4, 5], "val": [3, 4, 5], **whole},
    ]
    assert result.dropped_rows == {"train": 2}
    assert dataset.name is None


@embedded_only
def test_a_subclass_makes_its_own_splits_and_a_rank_may_leave_its_share_unread(shared_session, fit):
    class Reversed(DataConfig):
        def configure(self, datasets, world_size, worker_handles, worker_node_ids, **kwargs):
            assert len(worker_handles) == len(worker_node_ids) == world_size
            return [{"train": it} for it in datasets["train"].streaming_split(world_size)[::-1]]

    def loop():
        if train.get_context().get_world_rank() == 1:
            return None
        rows = ids(train.get_dataset_shard())
        return rows[0], len(rows)

    dataset = data.range(20_000, override_num_blocks=20)
    dataset.context.execution_options.resource_limits.object_store_memory = 32_000
    scaling = {"resources_per_worker": {"CPU": 2}}
    result = fit(loop, scaling=scaling, datasets={"train": dataset}, dataset_config=Reversed())
    assert result.return_value == (1000, 10_000)


@embedded_only
def test_a_datasets_selector_is_kept_unless_its_options_set_one(shared_session):
    own, other = {"ray-subcluster": "own"}, {"ray-subcluster": "other"}
    dataset = data.range(1)
    dataset.context.execution_options.label_selector = own
    options = {
        "a": ExecutionOptions(preserve_order=True),
        "b": ExecutionOptions(label_selector=other),
    }
    config = DataConfig([], options)
    (given,) = config.configure(dict.fromkeys("abc", dataset), 1, None, None)
    assert [each.get_context().execution_options for each in given.values()] == [
        ExecutionOptions(preserve_order=True, label_selector=own),
        ExecutionOptions(label_selector=other),
        ExecutionOptions(label_selector=own),
    ]
    assert dataset.context.execution_options == ExecutionOptions(label_selector=own)
    assert options["a"].label_selector is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"datasets_to_split": ["trian"]}, ValueError, "names 'trian'.*mean 'train'"),
        ({"execution_options": {"val": ExecutionOptions()}}, ValueError, "options names 'val'"),
        ({"keep_all_rows": "train"}, TypeError, '"all" or a list'),
        ({"execution_options": {"train": {}}}, TypeError, "must be an ExecutionOptions"),
        ({"dataset_checkpoint_configs": {"train": 1}}, NotImplementedError, "state_dict"),
    ],
)
def test_a_wrong_data_config_is_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        DataParallelTrainer(
            lambda: None, datasets={"train": data.range(1)}, dataset_config=DataConfig(**arguments)
        )


@embedded_only
def test_a_run_killed_three_times_in_mid_epoch_ends_on_the_same_weights(shared_session, tmp_path):
    torch = pytest.importorskip("torch")
    from sunglint.train.torch import TorchTrainer, prepare_model

    def features(batch):
        x = np.stack([np.sin(batch["id"]), np.cos(batch["id"] * 0.7)], axis=1).astype(np.float32)
        return {"x": x, "y": x[:, :1] * x[:, 1:]}

    def loop(config):
        rank = train.get_context().get_world_rank()
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        saved = {"epoch": 0, "step": 0, "data": None, "net": net.state_dict()}
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                saved = torch.load(Path(folder, "state.pt"))
        net.load_state_dict(saved["net"])
        model, step = prepare_model(net), saved["step"]
        shard = train.get_dataset_shard("train", state_dict=saved["data"])
        for epoch in range(saved["epoch"], 2):
            for batch in shard.iter_torch_batches(
                batch_size=8, local_shuffle_buffer_size=20, local_shuffle_seed=epoch
            ):
                model.zero_grad()
                torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
                for weights in net.parameters():
                    weights.data -= 0.1 * weights.grad
                step += 1
                killed = tmp_path / f"killed-{step}"
                if step in config["kills"] and rank == step % 2 and not killed.exists():
                    killed.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                if step % 3 == 0:
                    state = {"epoch": epoch, "step": step, "data": shard.state_dict()}
                    with tempfile.TemporaryDirectory() as folder:
                        torch.save(state | {"net": net.state_dict()}, Path(folder, "state.pt"))
                        train.report({}, None if rank else Checkpoint.from_directory(folder))
        return step, [weights.tolist() for weights in net.parameters()]

    def run(name, kills):
        rows = data.range(250, override_num_blocks=10).filter(lambda row: row["id"] % 5)
        return TorchTrainer(
            loop,
            train_loop_config={"kills": kills},
            datasets={"train": rows.random_shuffle(seed=RandomSeedConfig(7)).map_batches(features)},
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(name, tmp_path, failure_config=train.FailureConfig(3)),
        ).fit()

    steady = run("steady", []).return_value
    assert steady[0] == 26
    assert run("killed", [5, 10, 20]).return_value == steady
    assert len(list(tmp_path.glob("killed-*"))) == 3


@pytest.mark.parametrize("zone", ["a", "b"], ids=["on the workers' CPUs", "on other nodes"])
def test_ingest_stays_in_its_subcluster_while_workers_fill_theirs(cluster, fit, zone):
    def here():
        return sunglint.get_runtime_context().get_node_id()

    def loop():
        shards = [train.get_dataset_shard(split=split) for split in (True, False)]
        return here(), {row["node"] for shard in shards for row in shard.iter_rows()}

    options = ExecutionOptions(label_selector={"zone": zone})
    result = fit(
        loop,
        scaling={"label_selector": {"zone": "a"}},
        datasets={"train": data.range(8).map(lambda row: {"node": here()})},
        dataset_config=DataConfig(execution_options=options),
    )
    assert result.return_value == (cluster.zones["a"], {cluster.zones[zone]})


@embedded_only
def test_the_death_of_the_actor_that_deals_the_rows_is_the_systems_fault(shared_session, fit):
    def loop():
        ids(shard := train.get_dataset_shard("train"))
        alive = [("class_name", "=", "SplitCoordinator"), ("state", "=", "ALIVE")]
        for actor in list_actors(filters=alive):
            os.kill(actor.pid, signal.SIGKILL)
        ids(shard)

    with pytest.raises(train.WorkerGroupError, match="its split has ended") as info:
        fit(loop, datasets={"train": data.range(4)}, scaling={"num_workers": 1})
    assert info.value.fault == train.Fault("system", "SIGKILL", (0,))
