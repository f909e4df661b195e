"""Real XGBoost over its own collective."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xgboost
from threadpoolctl import threadpool_info

import sunglint
from sunglint import train
from sunglint.train.xgboost import RayTrainReportCallback, XGBoostConfig, XGBoostTrainer

ROUNDS, ROWS = 8, 401
PARAMS = {"max_depth": 3, "base_score": 0, "nthread": 1}
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def table(rows=ROWS):
    """With few distinct values, the bins do not depend on how the rows are split."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 10, (rows, 3)), columns=["a", "b", "c"])
    return frame.assign(y=frame.a * frame.b + 10 * random.normal(size=rows))


def matrix(frame):
    return xgboost.DMatrix(frame.drop(columns="y"), label=frame["y"])


def predictions(model):
    return model.inplace_predict(table().drop(columns="y"))


def shard():
    return train.get_dataset_shard("train").materialize().to_pandas()


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


class Reports(train.UserCallback):
    def __init__(self):
        self.all, self.saved = [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.all.append(metrics)
        if checkpoint:
            self.saved.append(RayTrainReportCallback.get_model(checkpoint).num_boosted_rounds())


class Die(xgboost.callback.TrainingCallback):
    def before_iteration(self, model, epoch, evals_log):
        if model.num_boosted_rounds() == 4:
            os.kill(os.getpid(), signal.SIGKILL)


def test_two_workers_train_one_model_on_every_row_and_resume_when_the_trackers_rank_is_killed(
    shared_session, fit, tmp_path, eventually
):
    def loop():
        rank, checkpoint = train.get_context().get_world_rank(), train.get_checkpoint()
        Path(tmp_path, f"{os.getpid()}.pid").touch()
        model = RayTrainReportCallback.get_model(checkpoint) if checkpoint else None
        done = model.num_boosted_rounds() if model else 0
        rows = matrix(frame := shard())
        callbacks = [RayTrainReportCallback(frequency=3), *[Die()] * (rank == done == 0)]
        model = xgboost.train(
            PARAMS, rows, ROUNDS - done, evals=[(rows, "all")], xgb_model=model, callbacks=callbacks
        )
        tracker = sys.modules["sunglint.train.xgboost._backend"]._tracker_address
        train.report(
            {
                "model": model.get_dump(),
                "frame": frame,
                "rank": xgboost.collective.get_rank(),
                "resumed_from": done,
                "tracker": [a.ip for a in listening() if a.port == tracker["dmlc_tracker_port"]],
            }
        )

    reports, ports = Reports(), listening()
    result = fit(
        loop,
        trainer=XGBoostTrainer,
        datasets={"train": sunglint.data.from_pandas(table())},
        max_failures=1,
        run={"callbacks": [reports]},
    )

    first, second = reports.all[-1]
    assert first["model"] == second["model"]
    assert [(r["rank"], r["resumed_from"]) for r in (first, second)] == [(0, 3), (1, 3)]
    assert sorted(len(r["frame"]) for r in (first, second)) == [200, 201]
    assert (first["tracker"], second["tracker"]) == (["127.0.0.1"], [])
    assert reports.saved == [3, 6, 8]

    trained = predictions(RayTrainReportCallback.get_model(result.checkpoint))
    on_all = predictions(xgboost.train(PARAMS, matrix(table()), ROUNDS))
    on_one = predictions(xgboost.train(PARAMS, matrix(first["frame"]), ROUNDS))
    assert trained == pytest.approx(on_all, abs=1e-3)
    assert trained != pytest.approx(on_one, abs=1)
    error = np.sqrt(np.mean((trained - table().y) ** 2))
    assert result.metrics == {"all-rmse": pytest.approx(error, rel=1e-4)}

    pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert len(pids) == 4
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    assert listening() <= ports


@embedded_only
def test_a_rank_that_raises_ends_the_run_while_its_peer_waits_in_the_collective(
    shared_session, fit
):
    def loop():
        if train.get_context().get_world_rank() == 1:
            raise ZeroDivisionError("my bug")
        xgboost.train(PARAMS, matrix(table()), ROUNDS)

    with pytest.raises(train.WorkerGroupError, match="my bug") as raised:
        fit(loop, trainer=XGBoostTrainer)
    assert list(raised.value.worker_failures) == [1]


@embedded_only
def test_a_rank_that_returns_early_fails_its_peer_and_does_not_leave_it_waiting(
    shared_session, fit
):
    def loop():
        rows = matrix(table())
        xgboost.train(PARAMS, rows, 1 + train.get_context().get_world_rank())

    with pytest.raises(train.WorkerGroupError, match="XGBoostError"):
        fit(loop, trainer=XGBoostTrainer)


@embedded_only
def test_a_rank_with_an_empty_shard_takes_part_and_threads_follow_the_cpus(shared_session, fit):
    def loop():
        frame = shard()
        model = xgboost.train({"min_child_weight": 0, "base_score": 0}, matrix(frame), 2)
        threads = {
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"
        }
        train.report({"shape": frame.shape, "model": model.get_dump(), "threads": threads})

    reports = Reports()
    fit(
        loop,
        trainer=XGBoostTrainer,
        datasets={"train": sunglint.data.from_pandas(table(1))},
        run={"callbacks": [reports]},
    )
    [(first, second)] = reports.all
    assert sorted([first["shape"], second["shape"]]) == [(0, 4), (1, 4)]
    assert first["model"] == second["model"]
    assert first["threads"] == {int(os.environ.get("OMP_NUM_THREADS", "1"))}


@embedded_only
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_early_stopping_saves_the_best_model_with_its_own_score(shared_session, fit, workers):
    def loop():
        rank = train.get_context().get_world_rank()
        frame = table()[rank::2]
        callbacks = [
            xgboost.callback.EarlyStopping(rounds=3, save_best=True),
            RayTrainReportCallback({"loss": "valid-rmse"}, "model.json"),
        ]
        if rank == 1:
            callbacks.reverse()  # As XGBoost 3.0 may, which keeps them in a set.
        evals = [(matrix(frame[100:]), "valid")]
        model = xgboost.train(PARAMS, matrix(frame[:100]), 200, evals=evals, callbacks=callbacks)
        return model.best_iteration, model.best_score, xgboost.collective.is_distributed()

    result = fit(loop, trainer=XGBoostTrainer, scaling={"num_workers": workers})
    best, score, is_distributed = result.return_value
    assert best < 100
    assert is_distributed == (workers == 2)
    assert result.metrics == {"loss": pytest.approx(score)}
    saved = RayTrainReportCallback.get_model(result.checkpoint, "model.json")
    assert saved.num_boosted_rounds() == best + 1
    with pytest.raises(FileNotFoundError, match=r"no 'model.ubj', but \['model.json'\]"):
        RayTrainReportCallback.get_model(result.checkpoint)


@embedded_only
def test_a_finished_run_that_is_run_again_keeps_its_one_checkpoint_and_metrics(shared_session, fit):
    def loop():
        checkpoint, rows = train.get_checkpoint(), matrix(table())
        xgboost.train(
            PARAMS,
            rows,
            0 if checkpoint else 2,
            evals=[(rows, "all")],
            xgb_model=checkpoint and RayTrainReportCallback.get_model(checkpoint),
            callbacks=[RayTrainReportCallback("all-rmse", frequency=2)],
        )

    first, again = (fit(loop, trainer=XGBoostTrainer, scaling={"num_workers": 0}) for _ in "12")
    assert list(first.metrics) == ["all-rmse"]
    assert again.metrics == first.metrics
    assert len(again.best_checkpoints) == 1


@embedded_only
def test_cross_validation_reports_means_and_spreads_and_refuses_to_save(shared_session, fit):
    def loop():
        def cv(**arguments):
            callbacks = [RayTrainReportCallback(**arguments)]
            return xgboost.cv(PARAMS, matrix(table()), 2, callbacks=callbacks)

        def split(results):
            return dict(zip(["mean", "std"], results["test-rmse"], strict=True))

        with pytest.raises(ValueError, match="checkpoint_at_end=False"):
            cv()
        with pytest.raises(ValueError, match=r"'test-rsme'.*\['train-rmse', 'test-rmse'\]"):
            cv(metrics=["test-rsme"], checkpoint_at_end=False)
        return cv(checkpoint_at_end=False, results_postprocessing_fn=split)

    reports = Reports()
    options = {"scaling": {"num_workers": 0}, "run": {"callbacks": [reports]}}
    rounds = fit(loop, trainer=XGBoostTrainer, **options).return_value
    assert reports.all == [
        [{"mean": mean, "std": std}]
        for mean, std in rounds[["test-rmse-mean", "test-rmse-std"]].to_numpy()
    ]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: XGBoostTrainer(label_column="y"), DeprecationWarning, "train_loop_per_worker"),
        (lambda: XGBoostTrainer(), TypeError, "train_loop_per_worker must be a function"),
        (lambda: XGBoostTrainer.get_model(None), DeprecationWarning, "RayTrainReportCallback"),
        (lambda: XGBoostTrainer(table, xgboost_config={"a": 1}), TypeError, "xgboost_config"),
        (lambda: XGBoostConfig("federated"), NotImplementedError, "rabit"),
        (lambda: RayTrainReportCallback(frequency=-1), ValueError, "frequency"),
        (lambda: RayTrainReportCallback(metrics=[1]), TypeError, "metrics"),
        (lambda: RayTrainReportCallback(filename="a/model.ubj"), ValueError, "filename"),
        (lambda: RayTrainReportCallback(results_postprocessing_fn=1), TypeError, "function"),
        (lambda: RayTrainReportCallback.get_model(None), TypeError, "Checkpoint"),
    ],
)
def test_a_bad_argument_is_refused_by_name(call, error, text):
    with pytest.raises(error, match=text):
        call()
