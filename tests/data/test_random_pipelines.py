"""Random pipelines give the same rows optimised, unoptimised and in DuckDB.

SUNGLINT_TEST_PIPELINES is how many to try, or a range of seeds such as 170-180.
"""

import os

import pytest

from sunglint.data import DataContext

from .random_pipelines import Generator

FIRST, _, LAST = os.environ.get("SUNGLINT_TEST_PIPELINES", "40").rpartition("-")
SEEDS = range(int(FIRST or 0), int(LAST))
ON_RAY = 3


def comparable(rows, ordered):
    """As text, in which NaN equals NaN and 1 differs from 1.0. Adding 0.0 makes -0.0 into 0.0."""
    texts = [repr([v + 0.0 if isinstance(v, float) else v for v in row]) for row in rows]
    return texts if ordered else sorted(texts)


def run(pipeline, optimised):
    DataContext.get_current().enable_optimizer = optimised
    rows = pipeline.build().take_all()
    assert all(list(row) == list(pipeline.columns) for row in rows)
    return [tuple(row.values()) for row in rows]


def check(seed, folder):
    generator = Generator(seed, folder)
    pipeline = generator.pipeline()
    print(f"seed {seed}:", *pipeline.story, sep="\n  ")
    if pipeline.fails:
        for optimised in (False, True):
            with pytest.raises(ValueError, match="divide by zero"):
                run(pipeline, optimised)
        return
    plain, optimised = run(pipeline, optimised=False), run(pipeline, optimised=True)
    expected = generator.expected(pipeline)
    assert comparable(plain, pipeline.ordered) == comparable(expected, pipeline.ordered)
    in_order = pipeline.ordered or pipeline.repeatable
    assert comparable(optimised, in_order) == comparable(plain, in_order)


@pytest.fixture(autouse=True)
def _own_context(monkeypatch):
    monkeypatch.setattr(DataContext, "_current", DataContext())


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_agrees_with_duckdb_optimised_or_not(shared_session, seed, tmp_path):
    check(seed, tmp_path)


@pytest.mark.ray
@pytest.mark.parametrize("engine", ["ray"], indirect=True)
def test_random_pipelines_agree_with_duckdb_on_ray_too(shared_session, tmp_path):
    for seed in SEEDS[:ON_RAY]:
        check(seed, tmp_path / str(seed))
