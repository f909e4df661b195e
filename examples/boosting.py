"""Train XGBoost on two workers, then score held-out rows in batch.

Install `sunglint[data,train]`, xgboost, pandas and scikit-learn, and run
`python examples/boosting.py`. It needs 2 CPUs.

The table is Breast Cancer Wisconsin (Diagnostic), by W. Wolberg, O. Mangasarian and N. Street,
from the UCI Machine Learning Repository, as scikit-learn ships it: 569 samples, 30 measurements
of cell nuclei, and a diagnosis.
"""

import tempfile

import xgboost
from sklearn.datasets import load_breast_cancer

import sunglint as ray
from sunglint import train
from sunglint.train.xgboost import RayTrainReportCallback, XGBoostTrainer


def matrix(name):
    """This worker's share of a dataset, as XGBoost wants it."""
    frame = train.get_dataset_shard(name).materialize().to_pandas()
    return xgboost.DMatrix(frame.drop(columns="target"), label=frame["target"])


def train_loop(config):
    """Runs in each worker. They pool their histograms, so all grow the same trees."""
    checkpoint = train.get_checkpoint()  # After a crash, go on from the last saved round.
    model = RayTrainReportCallback.get_model(checkpoint) if checkpoint else None
    done = model.num_boosted_rounds() if model else 0
    xgboost.train(
        {"objective": "binary:logistic", "eval_metric": "logloss", "max_depth": 3, "eta": 0.2},
        matrix("train"),
        num_boost_round=config["rounds"] - done,
        evals=[(matrix("valid"), "valid")],
        xgb_model=model,
        verbose_eval=False,
        callbacks=[RayTrainReportCallback(frequency=10)],
    )


class Scorer:
    """Loads the model once, then labels batches of rows."""

    def __init__(self, checkpoint):
        self.model = RayTrainReportCallback.get_model(checkpoint)

    def __call__(self, batch):
        chance = self.model.predict(xgboost.DMatrix(batch.drop(columns="target")))
        return {"correct": (chance > 0.5) == batch["target"].to_numpy()}


rows = ray.data.from_pandas(load_breast_cancer(as_frame=True).frame)
training, rest = rows.train_test_split(0.4, shuffle=True, seed=0)
valid, held_out = rest.train_test_split(0.5)

with tempfile.TemporaryDirectory() as workspace:
    result = XGBoostTrainer(
        train_loop,
        train_loop_config={"rounds": 40},
        datasets={"train": training, "valid": valid},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            storage_path=workspace, failure_config=train.FailureConfig(max_failures=1)
        ),
    ).fit()
    print(f"Validation log loss: {result.metrics['valid-logloss']:.3f}")

    scored = held_out.map_batches(
        Scorer, fn_constructor_args=[result.checkpoint], batch_format="pandas"
    )
    correct = [row["correct"] for row in scored.take_all()]
    print(f"Held-out accuracy: {sum(correct) / len(correct):.1%} of {len(correct)} rows")
