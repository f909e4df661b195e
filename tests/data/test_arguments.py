"""Bad and unsupported arguments are refused by name, before anything has started."""

import importlib.util
import sys

import pytest

import sunglint
from sunglint import data


class Model:
    def __call__(self, batch):
        return batch


def mapping(fn=dict, **arguments):
    return lambda: data.range(1).map_batches(fn, **arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.range(-1), "n must be at least 0"),
        (lambda: data.read_csv([]), "empty list"),
        (lambda: data.read_csv(__file__, sep=";"), r"read_csv\(sep="),
        (lambda: data.read_parquet(__file__, columns="a"), "columns must be a list"),
        (mapping(len, batch_size=0), "batch_size must be at least 1"),
        (mapping(len, batch_format="cudf"), "batch_format must be"),
        (mapping(len, concurrency=(1, 2)), "tuple only when fn is a class"),
        (mapping(len, compute=data.ActorPoolStrategy()), "needs a class"),
        (mapping(len, fn_constructor_args=[1]), "need fn to be a class"),
        (mapping(len, num_gpus=1), "give a batch_size"),
        (mapping(len, num_cpu=1), "Did you mean 'num_cpus'"),
        (mapping(len, num_returns=2), r"not support map_batches\(num_returns="),
        (mapping(Model, compute=data.TaskPoolStrategy()), "A class runs on actors"),
        (mapping(Model, concurrency=(3, 2)), "max_size must be at least 3"),
        (mapping(dict), "class with a __call__ method"),
        (mapping(len, fn_args="text"), "fn_args must be a list"),
        (mapping(len, on_error="skip"), r'on_error must be "raise" or a .*BadRows'),
        (lambda: data.range(9).random_sample(1.5), "fraction must be between 0 and 1"),
        (lambda: data.range(9).split(2, locality_hints=[1]), "locality_hints has 1 items"),
        (lambda: data.range(9).split_at_indices([3, 1]), "in order"),
        (lambda: data.range(9).split_proportionately([0.5, 0.5]), "less than 1"),
        (lambda: data.range(9).streaming_train_test_split(0.1, split_type="hash"), "hash_column"),
        (lambda: data.range_tensor(9, shape=3), r"such as \(3,\)"),
        (lambda: data.range(9).train_test_split(1.0), "between 0 and 1"),
        (lambda: data.range(9).train_test_split(0.5, shuffle=True, stratify="id"), "not both"),
        (lambda: data.range(9).streaming_split(0), "n must be at least 1"),
        (lambda: data.range(9).iter_batches(batch_size=-1), "batch_size must be at least 1"),
        (lambda: data.range(9).write_parquet("out", mode="upsert"), "mode must be one of"),
        (lambda: data.range(9).write_parquet("out", compression="zip"), "compression='zip'"),
    ],
)
def test_the_error_names_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not sunglint.is_initialized()


def test_a_missing_path_is_named_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv"):
        data.read_csv(tmp_path / "nowhere.csv")


def test_building_a_dataset_starts_nothing():
    dataset = data.read_csv(__file__).map_batches(Model).limit(3)
    assert repr(dataset) == "Dataset(ReadCSV -> MapBatches(Model) -> Limit(3))"
    assert not sunglint.is_initialized()


def test_a_setting_that_would_be_ignored_is_refused():
    with pytest.raises(AttributeError, match="no setting 'use_polars'"):
        data.DataContext.get_current().use_polars = True


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    package = importlib.util.module_from_spec(data.__spec__)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "sunglint\[data\]"'):
        data.__spec__.loader.exec_module(package)


def test_a_method_that_only_ray_has_is_named():
    dataset = data.range(1)
    for owner in (dataset, dataset.iterator()):
        with pytest.raises(AttributeError, match=rf"not provide {type(owner).__name__}\.to_tf"):
            owner.to_tf()


def test_a_concurrency_that_compute_overrides_is_warned_of(caplog):
    mapping(len, compute=data.TaskPoolStrategy(3), concurrency=1)()
    assert "concurrency=1 has no effect" in caplog.text
