"""Turns LightGBM's rounds into reports and checkpoints, and keeps the ranks in step."""

from __future__ import annotations

import functools
from typing import Any

from lightgbm import Booster, CVBooster

from sunglint import train
from sunglint.train._boosting import Choice, Postprocess, Reporter, Scores, model_file
from sunglint.train.collective import broadcast_from_rank_zero
from sunglint.train.lightgbm._backend import current_loop

# Each setting with its aliases, in LightGBM's order of precedence.
_MACHINES = ("machines", "workers", "nodes")
_LEARNER = ("tree_learner", "tree", "tree_type", "tree_learner_type")


class RayTrainReportCallback:
    """Reports each round's results, under names such as "valid-l2", and saves the model.

    `metrics` picks some of them, and as a dict `{new name: name}` renames them. What is picked
    passes through `results_postprocessing_fn`. The model is saved whenever it has a multiple of
    `frequency` rounds (never, with 0), and with `checkpoint_at_end` when training ends.

    Each rank reports the scores of its own shard. Later callbacks see rank 0's on every rank,
    so that early stopping ends all of them in the same round.
    """

    CHECKPOINT_NAME = "model.txt"

    def __init__(
        self,
        metrics: Choice = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocess = None,
    ) -> None:
        self._reporter = Reporter(
            metrics, filename, frequency, checkpoint_at_end, results_postprocessing_fn
        )
        self._history: dict[int, Scores] = {}
        self._saved_rounds: int | None = None

    @classmethod
    def get_model(cls, checkpoint: train.Checkpoint, filename: str = CHECKPOINT_NAME) -> Booster:
        """Load the model that this callback saved: after `lightgbm.cv`, a CVBooster."""
        with model_file(checkpoint, filename) as path, open(path, "rb") as file:
            if file.read(1) == b"{":
                return CVBooster(model_file=path)
            booster = Booster(model_file=path)
        # With these, refit() would wait for workers that are long gone.
        for name in ("machines", "num_machines", "local_listen_port"):
            booster.params.pop(name, None)
        return booster

    def __call__(self, env: Any) -> None:
        loop, rounds, reporter = current_loop(), env.iteration + 1, self._reporter
        apart = _why_apart(env.params)
        if env.iteration == env.begin_iteration:
            self._history, self._saved_rounds = {}, None
            if loop is not None and apart:
                loop.warn_of_separate_models(apart)

        results = env.evaluation_result_list or []
        scores = self._history[rounds] = _scores(results)
        is_last = rounds == env.end_iteration
        if reporter.is_due(rounds) or (is_last and reporter.at_end):
            self._saved_rounds = rounds
            reporter.report(scores, env.model)
        else:
            reporter.report(scores)

        if results and not apart and train.get_context().get_world_size() > 1:
            _adopt_rank_zeros(results)
        if loop is not None and reporter.at_end:
            # LightGBM tells no callback that training has stopped early.
            save = functools.partial(self._save_after_early_stop, env.model, _latest_path())
            loop.at_return = None if is_last else save

    def _save_after_early_stop(self, model: Any, latest_then: str | None) -> None:
        rounds = model.best_iteration  # It is also what save_model() keeps.
        is_unsaved = rounds in self._history and rounds != self._saved_rounds
        # A checkpoint that the loop has reported since must stay the latest.
        if broadcast_from_rank_zero(is_unsaved and _latest_path() == latest_then):
            self._reporter.report(self._history.get(rounds), model)


def _latest_path() -> str | None:
    checkpoint = train.get_checkpoint()
    return None if checkpoint is None else checkpoint.path


def _why_apart(params: dict[str, Any]) -> str | None:
    """Why these parameters do not make the workers train one model, if they don't."""
    if not any(params.get(name) for name in _MACHINES):
        return "the parameters lack those of get_network_params()"
    learner = next((params[name] for name in _LEARNER if params.get(name)), "serial")
    return 'tree_learner is "serial", the default' if learner.lower() == "serial" else None


def _scores(results: list[Any]) -> Scores:
    scores: Scores = {}
    for data, metric, value, _, *spread in results:
        if spread and spread[0] is not None:  # From lightgbm.cv.
            scores |= {f"{data}-{metric}-mean": value, f"{data}-{metric}-stdv": spread[0]}
        else:
            scores[f"{data}-{metric}"] = value
    return scores


def _adopt_rank_zeros(results: list[Any]) -> None:
    """A rank that stopped before the others would leave them waiting in LightGBM for hours."""
    theirs = broadcast_from_rank_zero({(data, name): float(v) for data, name, v, *_ in results})
    for index, own in enumerate(results):
        value = theirs.get((own[0], own[1]), own[2])
        if hasattr(own, "metric_value"):  # From LightGBM 4.7 on.
            results[index] = type(own)(own[0], own[1], value, own[3], own.metric_std_dev)
        else:
            results[index] = (*own[:2], value, *own[3:])
