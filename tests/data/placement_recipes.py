"""One use of each public call of Data, for the test that none of them leaves its subcluster.

A recipe takes a `Kit`. Whatever it returns is then consumed.
"""

import functools
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import sunglint
from sunglint import data
from sunglint.data import preprocessors
from sunglint.data.aggregate import Quantile, Sum
from sunglint.data.checkpoint import CheckpointConfig
from sunglint.data.expressions import col

TABLE = pa.table({"id": [3, 1, 2, 0, 5, 4], "group": [0, 1, 0, 1, 0, 1]})


class Kit:
    """Files to read, and datasets that are bound to `selector` only after they are built."""

    def __init__(self, folder, selector):
        self.folder, self.selector = folder, selector
        pq.write_table(TABLE, folder / "in.parquet")
        (folder / "in.csv").write_text("id\n1\n2\n")
        (folder / "in.json").write_text('{"id": 1}\n')
        np.save(folder / "in.npy", np.arange(4))
        Image.new("RGB", (2, 2)).save(folder / "in.png")
        self.connect = functools.partial(sqlite3.connect, folder / "db", timeout=60)
        connection = self.connect()
        connection.executescript("CREATE TABLE t (id); INSERT INTO t VALUES (1), (2)")
        connection.close()

    def path(self, name):
        return str(self.folder / name)

    def bound(self, dataset):
        dataset.context.execution_options.label_selector = self.selector
        return dataset

    @property
    def ds(self):
        return self.bound(data.from_arrow([TABLE[:3], TABLE[3:]]).map_batches(lambda batch: batch))

    @property
    def files(self):
        return self.bound(data.read_parquet(self.path("in.parquet")))

    @property
    def groups(self):
        return self.ds.groupby("group")

    @property
    def iterator(self):
        return self.ds.iterator()


def _on(subject, name, *args, **kwargs):
    return lambda kit: getattr(getattr(kit, subject), name)(*args, **kwargs)


def _plain(subject, names):
    return {name: _on(subject, name) for name in names.split()}


def _with(subject, **arguments):
    return {name: _on(subject, name, *args) for name, args in arguments.items()}


def _pool(kit):
    class Same:
        def __call__(self, batch):
            return batch

    return kit.ds.map_batches(Same, concurrency=1)


def _sink(kit):
    class Nowhere(data.Datasink):
        def write(self, blocks, ctx):
            return len(list(blocks))

    kit.ds.write_datasink(Nowhere())


def _source(kit):
    class One(data.Datasource):
        def get_read_tasks(self, parallelism):
            return [data.ReadTask(lambda: [{"id": [1]}], None)]

    return data.read_datasource(One())


def _checkpointed_write(kit):
    for _ in range(2):  # The second loads what the first has left.
        dataset = kit.files
        dataset.context.checkpoint_config = CheckpointConfig(
            "id", kit.path("checkpoint"), delete_checkpoint_on_success=False
        )
        dataset.write_parquet(kit.path("parquet"))


def _images(kit):
    return kit.bound(data.from_numpy(np.zeros((2, 2, 2, 3), np.uint8)))


def _huggingface(kit):
    import datasets

    return data.from_huggingface(datasets.Dataset(TABLE))


_STATISTICS = dict.fromkeys(["sum", "min", "max", "mean", "std"], ("id",))

DATASET = {
    **_plain("ds", "count iter_batches iter_rows iter_torch_batches iterator materialize explain"),
    **_plain("ds", "random_shuffle randomize_block_order show size_bytes stats take take_all"),
    **_plain("ds", "take_batch to_arrow_refs to_numpy_refs to_pandas to_pandas_refs"),
    **_plain("files", "columns input_files schema"),
    **_with("ds", **_STATISTICS, unique=["group"], aggregate=[Sum("id"), Quantile("id")]),
    **_with("ds", limit=[4], sort=["id"], random_sample=[0.5], set_name=["named"]),
    **_with("ds", split=[2], split_at_indices=[[2]], split_proportionately=[[0.5]]),
    **_with("ds", streaming_split=[1], streaming_train_test_split=[0.5]),
    **_with("ds", select_columns=[["id"]], drop_columns=[["id"]], rename_columns=[{"id": "n"}]),
    **_with("ds", with_column=["n", col("id") + 1], with_columns=[{"n": col("id") + 1}]),
    **_with("ds", map=[lambda row: row], flat_map=[lambda row: [row]], filter=[lambda row: True]),
    "add_column": _on("ds", "add_column", "n", lambda batch: batch["id"]),
    "context": lambda kit: kit.ds.context,
    "groupby": lambda kit: kit.ds.groupby(None).count(),
    "join": lambda kit: kit.ds.join(kit.files, "inner", 2, right_suffix="_r").select_columns("id"),
    "map_batches": _pool,
    "mix": lambda kit: kit.ds.mix(kit.files),
    "name": lambda kit: kit.ds.name,
    "num_blocks": lambda kit: kit.ds.materialize().num_blocks(),
    "repartition": lambda kit: [
        kit.ds.repartition(3),
        kit.ds.repartition(3, shuffle=True),
        kit.ds.repartition(2, keys=["group"]),
        kit.ds.repartition(target_num_rows_per_block=2),
    ],
    "shuffle_batches": _on("ds", "shuffle_batches", batch_size=2),
    "to_random_access_dataset": lambda kit: kit.ds.to_random_access_dataset("id").multiget([1]),
    "train_test_split": _on("ds", "train_test_split", 0.5, stratify="group"),
    "union": lambda kit: kit.ds.union(data.read_parquet(kit.path("in.parquet"))),
    "write_csv": lambda kit: kit.ds.write_csv(kit.path("csv")),
    "write_datasink": _sink,
    "write_images": lambda kit: _images(kit).write_images(kit.path("images"), "data"),
    "write_json": lambda kit: kit.ds.write_json(kit.path("json")),
    "write_numpy": lambda kit: kit.ds.write_numpy(kit.path("numpy"), column="id"),
    "write_parquet": _checkpointed_write,
    "write_sql": lambda kit: kit.ds.select_columns("id").write_sql(
        "INSERT INTO t VALUES (?)", kit.connect
    ),
    "zip": lambda kit: kit.ds.zip(kit.files),
}

GROUPED_DATA = {
    **_with("groups", **_STATISTICS, count=[], aggregate=[Sum("id"), Quantile("id")]),
    "map_groups": _on("groups", "map_groups", lambda group: group),
}

DATA_ITERATOR = {
    **_plain("iterator", "get_context iter_batches iter_rows iter_torch_batches materialize"),
    **_plain("iterator", "schema state_dict stats"),
    "load_state_dict": lambda kit: kit.files.iterator().load_state_dict(
        kit.files.iterator().state_dict()
    ),
}

READERS = {
    "from_arrow": lambda kit: data.from_arrow(TABLE),
    "from_arrow_refs": lambda kit: data.from_arrow_refs(sunglint.put(TABLE)),
    "from_blocks": lambda kit: data.from_blocks([TABLE]),
    "from_huggingface": _huggingface,
    "from_items": lambda kit: data.from_items([1, 2]),
    "from_numpy": lambda kit: data.from_numpy(np.arange(2)),
    "from_numpy_refs": lambda kit: data.from_numpy_refs(sunglint.put(np.arange(2))),
    "from_pandas": lambda kit: data.from_pandas(pd.DataFrame({"id": [1]})),
    "from_pandas_refs": lambda kit: data.from_pandas_refs(sunglint.put(pd.DataFrame({"id": [1]}))),
    "from_torch": lambda kit: data.from_torch([1, 2]),
    "range": lambda kit: data.range(2),
    "range_tensor": lambda kit: data.range_tensor(2),
    "read_binary_files": lambda kit: data.read_binary_files(kit.path("in.csv")),
    "read_csv": lambda kit: data.read_csv(kit.path("in.csv")),
    "read_datasource": _source,
    "read_images": lambda kit: data.read_images(kit.path("in.png")),
    "read_json": lambda kit: data.read_json(kit.path("in.json")),
    "read_numpy": lambda kit: data.read_numpy(kit.path("in.npy")),
    "read_parquet": lambda kit: data.read_parquet(kit.path("in.parquet")),
    "read_sql": lambda kit: data.read_sql("SELECT id FROM t", kit.connect),
    "read_text": lambda kit: data.read_text(kit.path("in.csv")),
}


def _fit(name, *args):
    return lambda kit: getattr(preprocessors, name)(*args).fit_transform(kit.ds)


def _multi_hot(kit):
    lists = kit.bound(data.from_items([{"tags": ["a", "b"]}]))
    return preprocessors.MultiHotEncoder(["tags"]).fit_transform(lists)


PREPROCESSORS = {
    **{
        name: _fit(name, ["id"])
        for name in (
            *("Categorizer", "Concatenator", "MaxAbsScaler", "MinMaxScaler", "Normalizer"),
            *("OneHotEncoder", "OrdinalEncoder", "RobustScaler", "SimpleImputer", "StandardScaler"),
        )
    },
    "Chain": lambda kit: preprocessors.Chain(
        preprocessors.MinMaxScaler(["id"]), preprocessors.StandardScaler(["id"])
    ).fit_transform(kit.ds),
    "LabelEncoder": _fit("LabelEncoder", "group"),
    "MultiHotEncoder": _multi_hot,
    "TorchVisionPreprocessor": lambda kit: preprocessors.TorchVisionPreprocessor(
        ["data"], lambda image: image
    ).transform(_images(kit)),
}
