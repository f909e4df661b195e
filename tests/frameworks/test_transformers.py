"""Hugging Face's Trainer on two workers, with a tiny BERT that starts from random weights."""

import json
import os
import signal
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import sunglint
from sunglint import train
from sunglint.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from sunglint.train.torch import TorchTrainer

pytestmark = [
    pytest.mark.parametrize("engine", ["embedded"], indirect=True),
    pytest.mark.usefixtures("shared_session"),
    pytest.mark.timeout(400),
]


def rows(count):
    """A row's first token is its number."""
    return [{"input_ids": np.array([n, n % 5, n % 3]), "labels": n % 2} for n in range(count)]


def dataset(count):
    return sunglint.data.from_items(rows(count), override_num_blocks=min(count, 2))


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return BertForSequenceClassification(config)


def make_trainer(folder, data, model=None, evaluated=None, metrics=None, **settings):
    defaults = {"learning_rate": 0.01, "max_steps": 8, "save_steps": 1, "logging_steps": 1}
    defaults |= {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return Trainer(
        make_model() if model is None else model,
        TrainingArguments(str(folder), **defaults | settings),
        train_dataset=data,
        eval_dataset=evaluated,
        compute_metrics=metrics,
    )


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def of_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def rank():
    return train.get_context().get_world_rank()


def batches(name, size=4, **options):
    return train.get_dataset_shard(name).iter_torch_batches(batch_size=size, **options)


class Mishaps(TrainerCallback):
    """Gives each rank random numbers of its own, and kills rank 1 once at each of some steps."""

    def __init__(self, folder, deaths):
        self.folder, self.deaths = folder, deaths

    def on_train_begin(self, args, state, control, **kwargs):
        torch.manual_seed(100 + rank())

    def on_step_begin(self, args, state, control, **kwargs):
        self.die_at(state.global_step)

    def on_train_end(self, args, state, control, **kwargs):
        self.die_at(state.global_step)

    def die_at(self, step):
        marker = self.folder / f"died-{step}"
        if rank() == 1 and step in self.deaths and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class NotesRows(TrainerCallback):
    """Keeps the rows of a worker's finished steps in a file, which outlasts the worker."""

    def __init__(self, seen, folder):
        self.seen, self.folder = seen, folder

    def on_step_end(self, args, state, control, **kwargs):
        (self.folder / f"rows-{rank()}-of-{args.world_size}").write_text(json.dumps(self.seen))


def train_or_resume(trainer, folder, deaths=()):
    trainer.add_callback(Mishaps(folder, deaths))
    trainer.add_callback(RayTrainReportCallback())
    checkpoint = train.get_checkpoint()
    prepare_trainer(trainer).train(checkpoint and os.path.join(checkpoint.path, "checkpoint"))
    return of_all_ranks(weights(trainer.model))


def undisturbed(trainer, folder):
    """Trains with no report. Returns each rank's weights, and the rows that it saw."""
    seen = []
    trainer.model.register_forward_pre_hook(
        lambda _, args, inputs: seen.extend(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    trainer.add_callback(Mishaps(folder, ()))
    prepare_trainer(trainer).train()
    return of_all_ranks(weights(trainer.model)), of_all_ranks(seen)


def alone_on(numbers, folder, **settings):
    """The weights after training in this process, on one rank's rows in their order."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (rows(32)[number] for number in numbers)

    settings |= {"save_strategy": "no", "per_device_train_batch_size": 4}
    trainer = make_trainer(folder, Stream(), **settings)
    trainer.add_callback(SeedAsRankZero())
    trainer.train()
    return weights(trainer.model)


class SeedAsRankZero(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        torch.manual_seed(100)


def test_shards_train_one_model_and_resume_at_the_right_batch_of_any_pass(fit, tmp_path):
    # A pass is 3 steps. Rank 1 dies at the end of one, in the second, and after the last step.
    deaths, shuffle = (3, 5, 8), {"local_shuffle_buffer_size": 4, "local_shuffle_seed": 1}
    (tmp_path / "out" / "checkpoint-99").mkdir(parents=True)
    os.utime(tmp_path / "out" / "checkpoint-99", (0, 0))

    def loop():
        trainer = make_trainer(tmp_path / "out", batches("train", **shuffle), save_total_limit=2)
        resumed = train_or_resume(trainer, tmp_path, deaths)
        calm = make_trainer(tmp_path / "calm", batches("calm", **shuffle), save_strategy="no")
        return resumed, *undisturbed(calm, tmp_path), calm.state.log_history

    shuffled = {
        name: dataset(24).random_shuffle(
            seed=sunglint.data.RandomSeedConfig(seed=1, reseed_after_execution=True)
        )
        for name in ("train", "calm")
    }
    result = fit(loop, trainer=TorchTrainer, datasets=shuffled, max_failures=3)
    resumed, calm, seen, history = result.return_value

    assert sum(entry.state == "RESTARTING" for entry in result.timeline) == 3
    assert resumed[0] == resumed[1] == calm[0] == calm[1]
    assert calm[0] != pytest.approx(alone_on(seen[0], tmp_path / "alone"), abs=0.01)
    for start in (0, 12):
        assert sorted(seen[0][start : start + 12] + seen[1][start : start + 12]) == [*range(24)]
    assert seen[0][:12] != seen[0][12:24]

    reported = [metrics for _, metrics in result.best_checkpoints]
    assert reported == history[:8]
    assert [metrics["step"] for metrics in reported] == [*range(1, 9)]
    saved = Path(result.checkpoint.path, RayTrainReportCallback.CHECKPOINT_NAME)
    assert weights(BertForSequenceClassification.from_pretrained(saved)) == calm[0]
    assert not any(path.is_symlink() for path in saved.iterdir())
    assert sorted(os.listdir(tmp_path / "out")) == ["checkpoint-7", "checkpoint-8"]


def test_a_shard_resumes_on_more_workers_with_each_row_that_was_left(fit, tmp_path):
    def loop():
        # 2 workers take 12 rows in 3 steps. 3 workers take the other 12 in 2.
        trainer, seen = make_trainer(tmp_path / "out", batches("train", 2), max_steps=5), []
        trainer.model.register_forward_pre_hook(
            lambda _, __, given: seen.extend(given["input_ids"][:, 0].tolist()), with_kwargs=True
        )
        trainer.add_callback(NotesRows(seen, tmp_path))
        return train_or_resume(trainer, tmp_path, deaths=[3])

    arguments = {"trainer": TorchTrainer, "datasets": {"train": dataset(24)}}
    with pytest.raises(train.WorkerGroupError, match="SIGKILL"):
        fit(loop, **arguments)
    result = fit(loop, scaling={"num_workers": 3}, **arguments)

    zero, one, two = result.return_value
    assert zero == one == two
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 2, 3, 4, 5]
    seen = [row for file in tmp_path.glob("rows-*") for row in json.loads(file.read_text())]
    assert sorted(seen) == [*range(24)]


def test_hugging_faces_datasets_resume_when_each_rank_has_its_own_output_dir(fit, tmp_path):
    settings = {"per_device_train_batch_size": 4, "max_steps": 5}

    def loop():
        data = datasets.Dataset.from_list(rows(24))
        trainer = make_trainer(tmp_path / f"out-{rank()}", data, **settings)
        resumed = train_or_resume(trainer, tmp_path, deaths=[4])
        calm = make_trainer(tmp_path / "calm", data, save_strategy="no", **settings)
        return resumed, *undisturbed(calm, tmp_path)

    result = fit(loop, trainer=TorchTrainer, max_failures=1)
    resumed, calm, seen = result.return_value

    assert (tmp_path / "died-4").exists()
    assert resumed[0] == resumed[1] == calm[0] == calm[1]
    assert sorted(seen[0][:12] + seen[1][:12]) == [*range(24)]
    assert calm[0] != pytest.approx(alone_on(seen[0], tmp_path / "alone", max_steps=5), abs=0.01)
    files = set(os.listdir(Path(result.checkpoint.path, "checkpoint")))
    assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= files


def test_uneven_evaluation_shards_count_every_row_once(fit, tmp_path):
    # With batches of 4: a batch more on one rank, a longer last batch, and a rank with no rows.
    sizes = {"more": 9, "longer": 11, "single": 1}

    def totals(found):
        return {"rows": len(found.label_ids), "sum": found.predictions.sum()}

    def language_model():
        torch.manual_seed(0)
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
        return GPT2LMHeadModel(GPT2Config(vocab_size=32, **sizes)).eval()

    def own_labels(batch):
        return dict.fromkeys(("input_ids", "labels"), torch.tensor(batch["input_ids"]))

    def loop():
        evaluated = {name: batches(name) for name in sizes}
        settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "max_steps": 4}
        trainer = make_trainer(tmp_path, batches("train"), None, evaluated, totals, **settings)
        train_or_resume(trainer, tmp_path)
        predicted = trainer.predict(batches("more")).predictions
        writer = prepare_trainer(make_trainer(tmp_path, None, language_model()))
        return predicted, writer.evaluate(batches("more", collate_fn=own_labels))["eval_loss"]

    result = fit(
        loop,
        trainer=TorchTrainer,
        datasets={name: dataset(size) for name, size in {"train": 16, **sizes}.items()},
        dataset_config=train.DataConfig(keep_all_rows=list(sizes)),
    )
    predicted, language_loss = result.return_value

    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [2, 4]
    model = BertForSequenceClassification.from_pretrained(f"{result.checkpoint.path}/checkpoint")
    whole = {name: torch.utils.data.default_collate(rows(size)) for name, size in sizes.items()}
    with torch.no_grad():
        for name, size in sizes.items():
            output = model(**whole[name])
            expected = [size, output.loss.item(), output.logits.sum().item()]
            found = [result.metrics[f"eval_{name}_{key}"] for key in ("rows", "loss", "sum")]
            assert found == pytest.approx(expected, abs=1e-4)
        logits = model(**whole["more"]).logits.numpy()
        assert np.sort(predicted, axis=0) == pytest.approx(np.sort(logits, axis=0), abs=1e-4)
    texts = [dict.fromkeys(("input_ids", "labels"), row["input_ids"]) for row in rows(9)]
    alone = make_trainer(tmp_path, None, language_model(), texts, per_device_eval_batch_size=9)
    assert language_loss == pytest.approx(alone.evaluate()["eval_loss"], abs=1e-4)


def test_what_would_go_wrong_in_silence_is_refused_or_warned_of(fit, tmp_path):
    def loop():
        with pytest.raises(ValueError, match="out of DataConfig's keep_all_rows"):
            prepare_trainer(make_trainer(tmp_path, batches("uneven"))).train()
        with pytest.raises(TypeError, match="iter_torch_batches"):
            prepare_trainer(make_trainer(tmp_path, train.get_dataset_shard("train")))
        with pytest.raises(NotImplementedError, match="batch_eval_metrics"):
            prepare_trainer(
                make_trainer(tmp_path, None, evaluated=batches("train"), batch_eval_metrics=True)
            )

        def unseeded():
            data = batches("train", local_shuffle_buffer_size=4)
            return make_trainer(tmp_path, data, max_steps=2, gradient_accumulation_steps=2)

        first = unseeded()
        first.data_collator = list
        prepare_trainer(first).train()
        torch.distributed.barrier()
        second, forwards = unseeded(), []
        second.model.register_forward_hook(lambda *_: forwards.append(1))
        prepare_trainer(second).train(str(tmp_path / "checkpoint-1"))
        other = prepare_trainer(make_trainer(tmp_path / "other", batches("train"), max_steps=1))
        other.train()
        torch.distributed.barrier()
        changed = prepare_trainer(make_trainer(tmp_path / "other", batches("changed")))
        with pytest.raises(ValueError, match=r"have changed.* set .* ignore_data_skip"):
            changed.train(resume_from_checkpoint=True)
        return len(forwards)

    result = fit(
        loop,
        trainer=TorchTrainer,
        datasets={"train": dataset(24), "uneven": dataset(9), "changed": dataset(16)},
        dataset_config=train.DataConfig(keep_all_rows=["uneven"]),
    )

    assert result.return_value == 1  # Of 3 batches, the first step took 2.
    position = json.loads((tmp_path / "checkpoint-1" / "shard_position.json").read_text())
    assert position == {"passes": 0, "batches": 2, "shard": None}
    log = Path(result.path, "logs/attempt-1/rank-0.log").read_text()
    assert "data_collator is not applied" in log
    assert "Give every shuffle a seed" in log


def test_workers_that_transformers_does_not_see_as_one_group_are_refused(fit, tmp_path):
    def loop():
        del os.environ["ACCELERATE_USE_CPU"]
        trainer = make_trainer(tmp_path, rows(8))
        with pytest.raises(RuntimeError, match="sees 1 of the 2 workers"):
            prepare_trainer(trainer)
        trainer.add_callback(RayTrainReportCallback())
        trainer.train()

    with pytest.raises(train.WorkerGroupError, match="each would train a model of its own"):
        fit(loop, trainer=TorchTrainer)
