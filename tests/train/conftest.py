import pytest

import sunglint
from sunglint.train import FailureConfig, RunConfig, ScalingConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer


@pytest.fixture
def fit(tmp_path, eventually):
    """`fit(loop, ...)` trains in the folder `tmp_path / "run"`, and checks that nothing is held."""

    def fit(
        loop,
        *,
        trainer=DataParallelTrainer,
        scaling=None,
        max_failures=0,
        run=None,
        **arguments,
    ):
        run_config = RunConfig(
            "run", tmp_path, failure_config=FailureConfig(max_failures), **(run or {})
        )
        scaling_config = ScalingConfig(**{"num_workers": 2, **(scaling or {})})
        try:
            return trainer(
                loop, scaling_config=scaling_config, run_config=run_config, **arguments
            ).fit()
        finally:
            total = sunglint.cluster_resources()
            eventually(lambda: sunglint.available_resources().get("CPU") == total["CPU"])

    return fit
