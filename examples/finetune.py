"""Fine-tune a text classifier on two workers, and validate each checkpoint while training goes on.

    pip install ".[train]" torch transformers accelerate
    python examples/finetune.py [FILE.csv] [--epochs N] [--out FOLDER]

The file has the columns `text` and `label`. Without one, it learns to route support messages that
are generated from templates. It needs 2 CPUs, and downloads a model of 90 MB.
"""

import argparse
import math
import os
import tempfile

import pyarrow
import torch
from pyarrow.csv import ConvertOptions, ParseOptions
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import sunglint as ray
from sunglint import train
from sunglint.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from sunglint.train.torch import TorchTrainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORKERS, BATCH_SIZE = 2, 8
TEMPLATES = ["Please help with my {}.", "My {} went wrong.", "I have a question about the {}."]
TOPICS = {
    "account": ["password", "login", "username", "profile", "sign-in code", "email address"],
    "billing": ["invoice", "refund", "payment", "credit card", "monthly fee", "receipt"],
    "delivery": ["parcel", "shipment", "courier", "package", "tracking link", "shipping date"],
}


def encode(batch, tokenizer, labels):
    inputs = tokenizer(list(batch["text"]), padding=True, truncation=True, return_tensors="pt")
    return {**inputs, "labels": torch.tensor([labels.index(label) for label in batch["label"]])}


def train_loop(config):
    """Runs in each worker. After a crash it runs again, and finds the latest checkpoint."""
    set_seed(0)
    labels, tokenizer = config["labels"], AutoTokenizer.from_pretrained(MODEL)
    names = dict(enumerate(labels))
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=names)
    batches = train.get_dataset_shard("train").iter_torch_batches(
        batch_size=BATCH_SIZE, collate_fn=lambda batch: encode(batch, tokenizer, labels)
    )
    arguments = TrainingArguments(
        config["scratch"],
        max_steps=config["steps"],  # A shard has no length, so Transformers cannot count them.
        learning_rate=2e-4,
        average_tokens_across_devices=False,  # That is for language models; it scales this loss.
        logging_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=batches, processing_class=tokenizer)
    trainer.add_callback(RayTrainReportCallback(validation=True))
    trainer = prepare_trainer(trainer)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.train(resume_from_checkpoint=f"{folder}/checkpoint")
    else:
        trainer.train()


def validate(checkpoint, held_out, labels):
    """Runs as a task of its own. What it returns joins the checkpoint's metrics."""
    with checkpoint.as_directory() as folder:
        model = AutoModelForSequenceClassification.from_pretrained(f"{folder}/checkpoint")
        tokenizer = AutoTokenizer.from_pretrained(f"{folder}/checkpoint")
    loss = correct = count = 0
    for batch in held_out.iter_batches(batch_size=64):
        inputs = encode(batch, tokenizer, labels)
        with torch.no_grad():
            output = model(**inputs)
        loss += output.loss.item() * len(output.logits)
        correct += (output.logits.argmax(dim=1) == inputs["labels"]).sum().item()
        count += len(output.logits)
    return {"val_loss": loss / count, "val_accuracy": correct / count}


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("csv", nargs="?", help="a file with the columns text and label")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--out", help="keep the checkpoints in this folder, and resume from it")
options = parser.parse_args()

if options.csv:
    columns = {"text": pyarrow.string(), "label": pyarrow.string()}
    rows = ray.data.read_csv(
        options.csv,
        parse_options=ParseOptions(newlines_in_values=True),
        convert_options=ConvertOptions(column_types=columns, include_columns=list(columns)),
    )
else:
    messages = [(t.format(x), label) for label in TOPICS for x in TOPICS[label] for t in TEMPLATES]
    rows = ray.data.from_items([{"text": text, "label": label} for text, label in messages])
labels = sorted(rows.unique("label"))
if len(labels) < 2 or rows.count() < 5 or options.epochs < 1:
    parser.error("it takes at least 2 labels, 5 rows and 1 epoch")
training, held_out = rows.train_test_split(0.2, shuffle=True, seed=0)
steps = options.epochs * math.ceil(training.count() // WORKERS / BATCH_SIZE)

with tempfile.TemporaryDirectory() as scratch:
    result = TorchTrainer(
        train_loop,
        train_loop_config={"labels": labels, "steps": steps, "scratch": f"{scratch}/trainer"},
        datasets={"train": training},
        scaling_config=train.ScalingConfig(num_workers=WORKERS),
        validation_config=train.ValidationConfig(lambda saved: validate(saved, held_out, labels)),
        run_config=train.RunConfig(
            name="finetune",
            storage_path=os.path.abspath(options.out or scratch),
            checkpoint_config=train.CheckpointConfig(5, "val_loss", "min"),
            failure_config=train.FailureConfig(max_failures=1),
        ),
    ).fit()

for _, metrics in sorted(result.best_checkpoints, key=lambda kept: kept[1]["step"]):
    print("Step {step}: loss {val_loss:.4f}, accuracy {val_accuracy:.0%}".format(**metrics))
best, metrics = result.best_checkpoints[-1]
print(f"Best: step {metrics['step']}" + (f", in {best.path}/checkpoint" if options.out else ""))
