"""Turns XGBoost's rounds into reports and checkpoints."""

from __future__ import annotations

from typing import Any

from xgboost import Booster
from xgboost.callback import TrainingCallback

from sunglint import train
from sunglint.train._boosting import Choice, Postprocess, Reporter, Scores, model_file
from sunglint.train.collective import broadcast_from_rank_zero


class RayTrainReportCallback(TrainingCallback):
    """Reports each round's results, under names such as "valid-rmse", and saves the model.

    `metrics` picks some of them, and as a dict `{new name: name}` renames them. What is picked
    passes through `results_postprocessing_fn`; under `xgboost.cv`, each is a (mean, std) pair.
    The model is saved whenever it has a multiple of `frequency` rounds (never, with 0), and
    with `checkpoint_at_end` when training ends.
    """

    CHECKPOINT_NAME = "model.ubj"

    def __init__(
        self,
        metrics: Choice = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocess = None,
    ) -> None:
        super().__init__()
        self._reporter = Reporter(
            metrics, filename, frequency, checkpoint_at_end, results_postprocessing_fn
        )
        self._first_round = self._reports = 0
        self._history: Any = None
        self._saved: object = None

    @classmethod
    def get_model(cls, checkpoint: train.Checkpoint, filename: str = CHECKPOINT_NAME) -> Booster:
        """Load the model that this callback saved in `checkpoint`."""
        with model_file(checkpoint, filename) as path:
            return Booster(model_file=path)

    def before_training(self, model: Any) -> Any:
        if not isinstance(model, Booster) and (self._reporter.frequency or self._reporter.at_end):
            raise ValueError(
                "xgboost.cv makes no one model to save. "
                "Use RayTrainReportCallback(frequency=0, checkpoint_at_end=False)."
            )
        self._first_round, self._history, self._saved = model.num_boosted_rounds(), None, None
        self._reports = 0
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        # It fills in place, also in a round whose end an earlier callback hides by stopping.
        self._history = evals_log
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._history = evals_log
        self._reports += 1
        if self._reporter.is_due(model.num_boosted_rounds()):
            self._save(model, self._scores(-1))
        else:
            self._reporter.report(self._scores(-1))
        return False

    def after_training(self, model: Any) -> Any:
        # XGBoost 3.0 orders its callbacks by chance, so ranks may differ in whether an early stop
        # hid the last round, and in what it has done to the model. All must report equally often.
        if self._rounds_run(model) > self._reports:
            self._reporter.report(self._scores(-1))
        if not self._reporter.at_end or broadcast_from_rank_zero(self._saved == _version(model)):
            return model
        if self._history is not None:
            # EarlyStopping(save_best=True) may have cut the last rounds off.
            self._save(model, self._scores(model.num_boosted_rounds() - self._first_round - 1))
        elif train.get_checkpoint() is None:
            # Otherwise a run that resumed with nothing left to do would lose its metrics.
            self._save(model, None)
        return model

    def _rounds_run(self, model: Any) -> int:
        lengths = [len(each) for data in (self._history or {}).values() for each in data.values()]
        return max(lengths) if lengths else int(model.num_boosted_rounds()) - self._first_round

    def _save(self, model: Any, scores: Scores | None) -> None:
        self._saved = _version(model)
        self._reporter.report(scores, model)

    def _scores(self, index: int) -> Scores:
        return {
            f"{data}-{metric}": values[min(index, len(values) - 1)]
            for data, metrics in self._history.items()
            for metric, values in metrics.items()
        }


def _version(model: Any) -> object:
    """Early stopping notes the best round in the attributes, after a checkpoint may be taken."""
    return model.num_boosted_rounds(), model.attributes()
