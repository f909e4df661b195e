"""Real Lightning on two workers."""

import logging
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.distributed.fsdp.wrap import wrap
from torch.utils.data import DataLoader, DistributedSampler

import sunglint
from sunglint import train
from sunglint.train import CheckpointUploadMode
from sunglint.train.collective import barrier
from sunglint.train.lightning import (
    RayDDPStrategy,
    RayDeepSpeedStrategy,
    RayFSDPStrategy,
    RayLightningEnvironment,
    RayTrainReportCallback,
    prepare_trainer,
)
from sunglint.train.torch import TorchTrainer, get_device

pytestmark = pytest.mark.timeout(400)  # Importing Lightning is slow on a busy machine.

EPOCHS = 4
ROWS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        self.seen = {}

    def loss(self, batch):
        x = ROWS[batch["id"].cpu()].to(self.device)
        return (self.net(x) - x[:, :2]).square().mean()

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(batch["id"].tolist())
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch["id"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def trained_alone(*ranks):
    """On these ranks' batches together, with neither Lightning's loop nor any worker."""
    model = Model()
    optimizer = model.configure_optimizers()
    samplers = [DistributedSampler(ROWS, 2, rank) for rank in ranks]
    for epoch in range(EPOCHS):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for batches in torch.tensor([list(sampler) for sampler in samplers]).split(4, dim=1):
            optimizer.zero_grad()
            model.loss({"id": batches.flatten()}).backward()
            optimizer.step()
    return model


def loader():
    return DataLoader([{"id": row} for row in range(len(ROWS))], batch_size=4)


def make_trainer(strategy, *callbacks, **arguments):
    defaults = {
        "accelerator": get_device().type,
        "plugins": [RayLightningEnvironment()],
        "max_epochs": EPOCHS,
        "logger": False,
        **dict.fromkeys(("enable_checkpointing", "enable_progress_bar"), False),
    }
    return pl.Trainer(strategy=strategy, callbacks=list(callbacks), **defaults | arguments)


def last_checkpoint():
    checkpoint = train.get_checkpoint()
    return checkpoint and os.path.join(checkpoint.path, RayTrainReportCallback.CHECKPOINT_NAME)


def from_each_rank(value):
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def leftovers(callback):
    """What any worker, dead or alive, has left in the place where checkpoints are first saved."""
    train.get_all_reported_checkpoints()
    barrier()
    return [str(path) for path in Path(callback.tmpdir_prefix).parent.glob("*/*")]


class Dies(pl.Callback):
    """Rank 1 gets the signal while `epoch`'s checkpoint is being saved."""

    def __init__(self, epoch, number, marker):
        self.epoch, self.number, self.marker = epoch, number, marker

    def on_save_checkpoint(self, trainer, model, checkpoint):
        is_due = (trainer.global_rank, trainer.current_epoch) == (1, self.epoch)
        if is_due and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), self.number)


@embedded_only
def test_two_workers_train_one_model_and_resume_after_a_kill(shared_session, fit, tmp_path):
    def loop():
        os.environ.update(SLURM_NTASKS="7", SLURM_PROCID="5", TORCHELASTIC_RUN_ID="other")
        model, callback = Model(), RayTrainReportCallback()
        death = Dies(2, signal.SIGKILL, tmp_path / "killed")
        trainer = prepare_trainer(make_trainer(RayDDPStrategy(), callback, death))
        trainer.fit(model, loader(), loader(), ckpt_path=last_checkpoint())
        return from_each_rank(model.state_dict()), list(model.seen), leftovers(callback)

    result = fit(loop, trainer=TorchTrainer, max_failures=1)

    (first, second), epochs_of_last_attempt, left = result.return_value
    together, one_shard = trained_alone(0, 1), trained_alone(0)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, together.state_dict())
    assert not torch.allclose(first["net.0.weight"], one_shard.net[0].weight, atol=1e-3)
    assert epochs_of_last_attempt == [2, 3]
    assert left == []
    positions = [(metrics["epoch"], metrics["step"]) for _, metrics in result.best_checkpoints]
    assert positions == [(0, 4), (1, 8), (2, 12), (3, 16)]
    assert set(result.metrics) == {"loss", "val_loss", "epoch", "step"}
    assert result.metrics["val_loss"] == pytest.approx(
        together.loss({"id": torch.arange(32)}).item(), rel=1e-4
    )
    assert os.listdir(result.checkpoint.path) == ["checkpoint.ckpt"]
    saved = Model.load_from_checkpoint(Path(result.checkpoint.path, "checkpoint.ckpt"))
    torch.testing.assert_close(saved.state_dict(), first)


@embedded_only
def test_dataset_shards_feed_every_epoch_and_checkpoints_are_validated_aside(
    shared_session, fit, tmp_path
):
    def loop():
        assert pl.utilities.rank_zero_only.rank == train.get_context().get_world_rank()
        model = Model()
        callback = RayTrainReportCallback(CheckpointUploadMode.ASYNC, True, checkpoint_frequency=2)
        # Lightning's own handler would survive this signal, and put the ranks out of step.
        death = Dies(1, signal.SIGTERM, tmp_path / "terminated")
        trainer = prepare_trainer(make_trainer(RayDDPStrategy(), callback, death))
        shards = [train.get_dataset_shard(name) for name in ("train", "val")]
        trainer.fit(model, *(shard.iter_torch_batches(batch_size=4) for shard in shards))
        return from_each_rank(model.seen), from_each_rank(model.state_dict())

    def validate(checkpoint):
        return {"saved_step": torch.load(Path(checkpoint.path, "checkpoint.ckpt"))["global_step"]}

    arguments = {
        "trainer": TorchTrainer,
        "datasets": {"train": sunglint.data.range(32), "val": sunglint.data.range(24)},
        "validation_config": train.ValidationConfig(validate),
    }
    with pytest.raises(train.WorkerGroupError, match="killed by SIGTERM"):
        fit(loop, **arguments)
    result = fit(loop, **arguments)

    seen, weights = result.return_value
    for epoch in range(EPOCHS):
        assert sorted(seen[0][epoch] + seen[1][epoch]) == list(range(32))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    reports = [metrics for _, metrics in result.best_checkpoints]
    assert [(each["epoch"], each["saved_step"]) for each in reports] == [(1, 8), (3, 16)]
    model = Model()
    model.load_state_dict(weights[0])
    assert reports[-1]["val_loss"] == pytest.approx(
        model.loss({"id": torch.arange(24)}).item(), rel=1e-4
    )


class WrapsItself(Model):
    def configure_model(self):
        self.net = wrap(self.net)


@embedded_only
@pytest.mark.parametrize(
    ("kind", "use_gpu"),
    [
        ("full", False),
        ("sharded", False),
        pytest.param("full", True, marks=two_gpus),
        pytest.param("sharded", True, marks=two_gpus),
    ],
)
def test_fsdp_shards_one_model_and_resumes_after_a_kill(
    shared_session, fit, tmp_path, kind, use_gpu
):
    def loop():
        model, callback = (Model() if kind == "full" else WrapsItself()), RayTrainReportCallback()
        policy = {torch.nn.Linear} if kind == "full" else None
        strategy = RayFSDPStrategy(state_dict_type=kind, auto_wrap_policy=policy)
        death = Dies(2, signal.SIGKILL, tmp_path / "killed")
        trainer = prepare_trainer(make_trainer(strategy, callback, death))
        trainer.fit(model, loader(), loader(), ckpt_path=last_checkpoint())
        held = sum(parameter.numel() for parameter in model.parameters())
        return held, list(model.seen), leftovers(callback)

    result = fit(loop, trainer=TorchTrainer, scaling={"use_gpu": use_gpu}, max_failures=1)

    assert result.return_value == (30 // 2, [2, 3], [])
    together = trained_alone(0, 1)
    assert result.metrics["val_loss"] == pytest.approx(
        together.loss({"id": torch.arange(32)}).item(), rel=1e-4
    )
    if kind == "full":
        saved = torch.load(Path(result.checkpoint.path, "checkpoint.ckpt"))["state_dict"]
        torch.testing.assert_close(saved, together.state_dict())


@embedded_only
def test_a_trainer_that_would_not_train_with_the_others_is_refused(shared_session, fit, caplog):
    def loop():
        with pytest.raises(RuntimeError, match=r"SingleDeviceStrategy.*strategy=RayDDPStrategy"):
            prepare_trainer(make_trainer("auto"))
        with pytest.raises(TypeError, match="takes a Lightning Trainer, not Model"):
            prepare_trainer(Model())
        unaware = make_trainer(RayDDPStrategy(), plugins=None)
        for use in (prepare_trainer, lambda trainer: trainer.fit(Model(), loader())):
            with pytest.raises(RuntimeError, match=r"plugins=\[RayLightningEnvironment\(\)\]"):
                use(unaware)
        elsewhere = make_trainer(RayDDPStrategy())
        elsewhere.strategy.parallel_devices = [torch.device("cuda")]
        with pytest.raises(RuntimeError, match="Pass accelerator='cpu'"):
            prepare_trainer(elsewhere)
        with pytest.raises(RuntimeError, match="precision='bf16-mixed' only on GPUs"):
            prepare_trainer(make_trainer(RayFSDPStrategy(), precision="bf16-mixed"))
        plugins = [RayLightningEnvironment(), AsyncCheckpointIO()]
        hasty = make_trainer(RayDDPStrategy(), RayTrainReportCallback(), plugins=plugins)
        with pytest.raises(RuntimeError, match="reported before it is written"):
            hasty.fit(Model(), loader())

    fit(loop, trainer=TorchTrainer, scaling={"num_workers": 0})

    with caplog.at_level(logging.WARNING):
        RayDDPStrategy(process_group_backend="nccl")
    assert "Use TorchConfig(backend=...)" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"checkpoint_frequency": 0}, ValueError, "checkpoint_frequency must be at least 1"),
        ({"checkpoint_frequency": True}, TypeError, "checkpoint_frequency must be an int"),
        ({"checkpoint_upload_mode": "ASYNC"}, TypeError, "checkpoint_upload_mode"),
        ({"checkpoint_upload_mode": CheckpointUploadMode.NO_UPLOAD}, ValueError, "would be lost"),
        ({"validation": "yes"}, TypeError, "validation must be a bool"),
    ],
)
def test_a_bad_argument_of_the_callback_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        RayTrainReportCallback(**arguments)


def test_deepspeed_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="does not support RayDeepSpeedStrategy"):
        RayDeepSpeedStrategy(stage=3)


def test_a_program_that_mixes_the_two_packages_is_told_so():
    import pytorch_lightning

    with pytest.raises(ValueError, match="imported both lightning and pytorch_lightning"):
        pytorch_lightning.Trainer(strategy=RayDDPStrategy())
