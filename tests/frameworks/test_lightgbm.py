"""Real LightGBM over its own network."""

import os
import signal
import socket

import lightgbm
import numpy as np
import pandas as pd
import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.train.lightgbm import (
    LightGBMTrainer,
    RayTrainReportCallback,
    get_network_params,
    normalize_pandas_for_lightgbm,
)

ROUNDS, ROWS = 8, 401
PARAMS = {"num_leaves": 6, "learning_rate": 0.3, "verbosity": -1, "num_threads": 1}
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 10, (ROWS, 3)), columns=["a", "b", "c"])
    return frame.assign(y=frame.a * frame.b + 10 * random.normal(size=ROWS))


def dataset(frame):
    return lightgbm.Dataset(frame.drop(columns="y"), label=frame["y"])


def predictions(model):
    return model.predict(table().drop(columns="y"), num_threads=1)


def distributed():
    return PARAMS | {"tree_learner": "data", "pre_partition": True} | get_network_params()


def rank():
    return train.get_context().get_world_rank()


class Reports(train.UserCallback):
    def __init__(self):
        self.all, self.saved = [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.all.append(metrics)
        if checkpoint:
            self.saved.append(RayTrainReportCallback.get_model(checkpoint).current_iteration())


def warnings_of(result):
    with open(f"{result.path}/journal.jsonl") as journal:
        return [line for line in journal if "a model of its own" in line]


@embedded_only
def test_two_workers_train_one_model_on_every_row_and_resume_after_a_kill(
    shared_session, fit, tmp_path
):
    def loop(config):
        checkpoint = train.get_checkpoint()
        model = RayTrainReportCallback.get_model(checkpoint) if checkpoint else None
        done = model.current_iteration() if model else 0
        shard = train.get_dataset_shard("train")
        frame = normalize_pandas_for_lightgbm(shard.materialize().to_pandas())

        def die(env):
            if (env.iteration, rank(), done) == (config["die_after"], 1, 0):
                os.kill(os.getpid(), signal.SIGKILL)

        rows, params = dataset(frame), distributed()
        callbacks = [RayTrainReportCallback(frequency=3), die]
        model = lightgbm.train(
            params, rows, ROUNDS - done, [rows], init_model=model, callbacks=callbacks
        )
        sockets = psutil.Process().net_connections()
        train.report(
            {
                "predictions": predictions(model),
                "frame": frame,
                "resumed_from": done,
                "listening": [
                    c
                    for c in sockets
                    if c.laddr.port == params["local_listen_port"] and c.status == "LISTEN"
                ],
                "hosts": {machine.split(":")[0] for machine in params["machines"].split(",")},
            }
        )

    def run(die_after):
        reports = Reports()
        result = fit(
            loop,
            trainer=LightGBMTrainer,
            train_loop_config={"die_after": die_after},
            datasets={"train": sunglint.data.from_pandas(table())},
            max_failures=1,
            run={"callbacks": [reports]},
        )
        return result, reports

    _, undisturbed = run(None)
    (tmp_path / "run").rename(tmp_path / "undisturbed")
    result, reports = run(3)

    first, second = reports.all[-1]
    model = RayTrainReportCallback.get_model(result.checkpoint)
    trained = predictions(model)
    assert list(trained) == list(first["predictions"]) == list(second["predictions"])
    assert trained == pytest.approx(undisturbed.all[-1][0]["predictions"], abs=1e-4)
    on_one = lightgbm.train(PARAMS, dataset(first["frame"]), ROUNDS)
    assert trained != pytest.approx(predictions(on_one), abs=1)
    assert sorted(len(r["frame"]) for r in (first, second)) == [200, 201]
    for each in (first, second):
        assert (each["resumed_from"], each["listening"], each["hosts"]) == (3, [], {"127.0.0.1"})
    assert reports.saved == [3, 6, 8]
    assert list(result.metrics) == ["training-l2"]
    assert warnings_of(result) == []
    assert model.refit(table().drop(columns="y"), table().y).current_iteration() == ROUNDS


@embedded_only
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_early_stopping_ends_all_ranks_together_and_saves_the_best_model(
    shared_session, fit, workers
):
    def loop():
        frame = table()[rank() :: 2]
        # Left alone, rank 1 would go on for as long as it can learn its rows by heart.
        valid = frame[:100] if rank() else frame[100:]
        callbacks = [lightgbm.early_stopping(3), RayTrainReportCallback({"loss": "valid_0-l2"})]
        model = lightgbm.train(
            distributed(), dataset(frame[:100]), 200, [dataset(valid)], callbacks=callbacks
        )
        train.report({"best": model.best_iteration})
        return model.best_iteration, model.best_score["valid_0"]["l2"]

    reports = Reports()
    options = {"scaling": {"num_workers": workers}, "run": {"callbacks": [reports]}}
    result = fit(loop, trainer=LightGBMTrainer, **options)
    best, score = result.return_value
    assert best < 100
    assert reports.all[-2] == [{"best": best}] * max(workers, 1)
    assert reports.saved == [best]
    assert result.metrics == {"loss": score}
    assert get_network_params() == {}


@embedded_only
def test_the_loops_own_checkpoint_after_an_early_stop_stays_the_latest(
    shared_session, fit, tmp_path
):
    def loop():
        callbacks = [lightgbm.early_stopping(3), RayTrainReportCallback()]
        rows, valid = dataset(table()[:100]), dataset(table()[100:])
        model = lightgbm.train(PARAMS, rows, 200, [valid], callbacks=callbacks)
        (tmp_path / "mine").mkdir()
        model.save_model(tmp_path / "mine" / "mine.txt")
        train.report({"mine": model.best_iteration < 100}, train.Checkpoint(tmp_path / "mine"))

    assert fit(loop, trainer=LightGBMTrainer, scaling={"num_workers": 0}).metrics == {"mine": True}


@embedded_only
@pytest.mark.parametrize(
    ("params", "reporting", "cause"),
    [
        (lambda: PARAMS | get_network_params(), True, "tree_learner is"),
        (lambda: PARAMS | {"tree_learner": "data"}, True, "lack those of get_network_params()"),
        (lambda: PARAMS, False, "never called get_network_params()"),
    ],
)
def test_workers_that_train_separate_models_are_warned_once(
    shared_session, fit, params, reporting, cause
):
    def loop():
        callbacks = [RayTrainReportCallback()] * reporting
        lightgbm.train(params(), dataset(table()[rank() :: 2]), 2, callbacks=callbacks)

    [warning] = warnings_of(fit(loop, trainer=LightGBMTrainer))
    assert cause in warning


@embedded_only
def test_a_port_is_held_until_it_is_asked_for_and_an_empty_shard_ends_the_run(shared_session, fit):
    def loop():
        from sunglint.train.lightgbm._backend import _addresses

        with pytest.raises(OSError, match="in use"):
            socket.create_server(_addresses[rank()])
        lightgbm.train(distributed(), dataset(table()[: 0 if rank() else None]), ROUNDS)

    with pytest.raises(train.WorkerGroupError, match="non empty") as raised:
        fit(loop, trainer=LightGBMTrainer)
    assert 1 in raised.value.worker_failures


@embedded_only
def test_cross_validation_reports_means_and_spreads_and_saves_every_fold(shared_session, fit):
    def loop():
        callbacks = [RayTrainReportCallback()]
        return lightgbm.cv(PARAMS, dataset(table()), 2, stratified=False, callbacks=callbacks)

    result = fit(loop, trainer=LightGBMTrainer, scaling={"num_workers": 0})
    assert {name[-7:]: value for name, value in result.metrics.items()} == {
        name[-7:]: values[-1] for name, values in result.return_value.items()
    }
    assert RayTrainReportCallback.get_model(result.checkpoint).current_iteration() == [2] * 5


def test_arrow_backed_numbers_become_nullable_types_and_other_columns_stay():
    types = ["int8", "uint64", "float32", "float64", "bool", "string"]
    frame = pd.DataFrame(
        {t: pd.array([1, None], "int8[pyarrow]").astype(f"{t}[pyarrow]") for t in types}
    )
    frame["plain"] = [1.5, 2.5]
    before = frame.dtypes.to_dict()
    normal = normalize_pandas_for_lightgbm(frame)
    assert [str(t) for t in normal.dtypes[:5]] == [
        "Int8",
        "UInt64",
        "Float32",
        "Float64",
        "boolean",
    ]
    assert normal[["string", "plain"]].equals(frame[["string", "plain"]])
    assert normal.isna().equals(frame.isna())
    assert frame.dtypes.to_dict() == before
    rows = lightgbm.Dataset(normal.drop(columns="string"), params={"verbosity": -1})
    assert rows.construct().num_feature() == 6


def test_the_arguments_that_ray_removed_are_refused_by_name():
    with pytest.raises(DeprecationWarning, match=r"LightGBMTrainer\(params=\.\.\.\)"):
        LightGBMTrainer(params={"objective": "binary"})


@embedded_only
def test_a_port_that_cannot_be_bound_is_explained(shared_session, fit):
    def loop():
        params = distributed()
        with socket.create_server(("127.0.0.1", params["local_listen_port"])):
            lightgbm.train(params, dataset(table()), ROUNDS)

    with pytest.raises(train.WorkerGroupError, match="only one distributed model"):
        fit(loop, trainer=LightGBMTrainer)
