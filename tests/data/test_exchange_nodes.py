"""Exchanges whose rows are stored on several nodes, one of which may be lost."""

import numpy as np
import pytest

import sunglint as ray
from sunglint.exceptions import ObjectLostError

ROWS = 80_000
"""Ray keeps a small object with its owner, so these must be enough for a node to hold them."""


def made_in(zone, start):
    def shifted(batch):
        return {"id": batch["id"] + start, "key": batch["id"] % 7}

    rows = ray.data.range(ROWS, override_num_blocks=2)
    return rows.map_batches(shifted, label_selector={"zone": zone})


def column(ds, name):
    return np.concatenate([batch[name] for batch in ds.iter_batches(batch_size=None)])


def test_rows_meet_across_nodes_and_none_goes_missing_with_a_lost_one(cluster):
    ds = made_in("a", 0).union(made_in("b", ROWS)).materialize()
    keys = np.tile(np.arange(ROWS) % 7, 2)
    sizes = ds.groupby("key").count()
    joined = ds.random_shuffle().join(sizes, "inner", 3, on=("key",)).sort("id").materialize()
    assert np.array_equal(column(joined, "id"), np.arange(2 * ROWS))
    assert np.array_equal(column(joined, "count()"), np.bincount(keys)[keys])

    ds = made_in("a", 0).union(made_in("b", ROWS)).materialize()
    ds.context.max_errored_blocks = -1  # It pardons a user's errors, and this is not one.
    cluster.remove_node(cluster.zones["b"])
    for result, rows in [(ds.sort("id"), 2 * ROWS), (ds.groupby("key").count(), 7), (ds, 2 * ROWS)]:
        if cluster.engine == "embedded":  # Its nodes share one store.
            assert len(column(result, "key")) == rows
        else:
            with pytest.raises(ObjectLostError, match="lost with the node"):
                column(result, "key")
