"""The fine-tuning example, run as a user runs it."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import pipeline

from sunglint.train import Result

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
TOPICS = {
    "01": ["soup", "bread", "cheese", "pasta", "salad", "cake", "rice", "pizza"],
    "NA": ["tennis", "football", "golf", "hockey", "rugby", "cricket", "boxing", "skiing"],
}
"""Labels that would not survive being read as numbers, or as missing."""
TEXTS = ["I like {}.", 'Well, "{}"\nit is.', "More {}, please"]
HELD_OUT = """
import json, pyarrow.csv, sunglint
options = pyarrow.csv.ParseOptions(newlines_in_values=True)
rows = sunglint.data.read_csv("texts.csv", parse_options=options)
print(json.dumps(rows.train_test_split(0.2, shuffle=True, seed=0)[1].take_all()))
"""


@pytest.mark.timeout(600)
def test_finetune_learns_a_csv_and_picks_the_best_checkpoint_by_validation(tmp_path):
    def save(labels):
        with open(tmp_path / "texts.csv", "w", newline="", encoding="utf-8-sig") as file:
            rows = [(label, "", text) for text, label in labels.items()]
            csv.writer(file).writerows([("label", "note", "text"), *rows])

    def run(*arguments):
        program = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"SUNGLINT_HOME": str(tmp_path / "home")},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert program.returncode == 0, program.stderr
        return program.stdout

    labels = {text.format(x): label for label in TOPICS for x in TOPICS[label] for text in TEXTS}
    save(labels)
    # Half of the held-out rows get the wrong label. So the surer the model, the worse its
    # validation loss, and the best checkpoint is neither the latest nor the best in training.
    for row in json.loads(run("-c", HELD_OUT))[::2]:
        labels[row["text"]] = "NA" if labels[row["text"]] == "01" else "01"
    save(labels)

    output = run(EXAMPLE, "texts.csv", "--epochs", "2", "--out", "runs")

    kept = Result.from_path(tmp_path / "runs" / "finetune").best_checkpoints
    (latest, second), (best, first) = kept
    assert (first["step"], second["step"]) == (3, 6)
    assert first["val_loss"] < second["val_loss"]
    assert first["loss"] > second["loss"]
    assert second["val_accuracy"] == 0.5
    assert f"Best: step 3, in {best.path}/checkpoint" in output

    classify = pipeline("text-classification", f"{latest.path}/checkpoint")
    unseen = ["I like noodles.", "I like basketball.", "More stew, please", "More baseball, please"]
    assert [each["label"] for each in classify(unseen)] == ["01", "NA", "01", "NA"]
