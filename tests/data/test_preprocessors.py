"""Preprocessors: what they learn and apply, beside scikit-learn where it has the same."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from sunglint import data
from sunglint.data.preprocessor import Preprocessor, PreprocessorNotFittedException
from sunglint.data.preprocessors import (
    Categorizer,
    Chain,
    Concatenator,
    LabelEncoder,
    MaxAbsScaler,
    MinMaxScaler,
    MultiHotEncoder,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    SimpleImputer,
    StandardScaler,
    TorchVisionPreprocessor,
)

NAN = float("nan")

on_one_engine = pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")


def dataset(**columns):
    table = pa.table(columns)
    return data.from_arrow([table[:2], table[2:]])


def applied(preprocessor, **columns):
    return preprocessor.transform_batch(pa.table(columns)).to_pydict()


def test_a_chain_prepares_rows_for_a_model(shared_session):
    rows = dataset(age=[1, None, 3, 2], town=["b", "a", "b", "a"], label=["no", "yes", "no", "no"])
    labels = LabelEncoder("label")
    chain = Chain(
        SimpleImputer(["age"]),
        MinMaxScaler(["age"]),
        OneHotEncoder(["town"]),
        labels,
        Concatenator(["age", "town"], "features", np.float32, flatten=True),
    )
    prepared = chain.fit_transform(rows)
    batch = prepared.take_batch()
    assert list(batch) == ["label", "features"]
    assert batch["label"].tolist() == [0, 1, 0, 0]
    assert batch["features"].dtype == np.float32
    assert batch["features"].tolist() == [[0, 0, 1], [0.5, 1, 0], [1, 0, 1], [0.5, 1, 0]]
    decoded = labels.inverse_transform(prepared).take_batch()
    assert decoded["label"].tolist() == ["no", "yes", "no", "no"]

    request = {"age": np.array([5]), "town": np.array(["c"]), "label": np.array(["yes"])}
    for restored in (
        Preprocessor.deserialize(chain.serialize()),
        pickle.loads(pickle.dumps(chain)),
    ):
        assert restored.transform_batch(request)["features"].tolist() == [[2, 0, 0]]


@on_one_engine
@pytest.mark.usefixtures("shared_session")
class TestFitting:
    @pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler])
    def test_scalers_agree_with_scikit_learn(self, scaler):
        from sklearn import preprocessing

        values = np.random.default_rng(0).normal(3, 5, 50)
        values[7] = NAN
        columns = {"x": values, "tiny": values * 1e-10, "same": [0.1] * 50, "n": np.arange(50)}
        batch = scaler(list(columns)).fit_transform(dataset(**columns)).take_batch(50)
        expected = getattr(preprocessing, scaler.__name__)().fit_transform(pd.DataFrame(columns))
        np.testing.assert_allclose(np.column_stack(list(batch.values())), expected, atol=1e-12)

    def test_statistics_have_rays_names_and_nulls_pass_through(self):
        rows = dataset(x=[-3, None, 1], nothing=[None] * 3)
        scalers = [
            each(["x"]) for each in (StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler)
        ]
        assert [scaler.fit(rows).stats_ for scaler in scalers] == [
            {"mean(x)": -1, "std(x)": 2},
            {"min(x)": -3, "max(x)": 1},
            {"abs_max(x)": 3},
            {"low_quantile(x)": -2, "median(x)": -1, "high_quantile(x)": 0},
        ]
        assert applied(scalers[0], x=[None, 3]) == {"x": [None, 2]}
        blank = RobustScaler(["nothing"], output_columns=["y"]).fit(rows)
        assert applied(blank, nothing=[1]) == {"nothing": [1], "y": [None]}

    def test_quantiles_of_many_values_are_close(self):
        values = np.random.default_rng(0).permutation(100_000)
        rows = data.from_arrow([pa.table({"x": part}) for part in np.split(values, 10)])
        stats = RobustScaler(["x"], quantile_precision=100).fit(rows).stats_
        assert list(stats.values()) == pytest.approx([25_000, 50_000, 75_000], abs=200)

    def test_categories_are_numbered_in_order_and_unseen_ones_are_blank(self):
        rows = dataset(c=["b", "c", "c", "a", "b", "d"], n=[30, 10, 10, 20, 10, 10])
        ordinal = OrdinalEncoder(["c", "n"]).fit(rows)
        assert ordinal.stats_["unique_values(n)"] == {10: 0, 20: 1, 30: 2}
        assert applied(ordinal, c=["c", "z"], n=[20.0, 20.5]) == {"c": [2, None], "n": [1, None]}
        hot = OneHotEncoder(["c"], max_categories={"c": 3}).fit(rows)
        assert applied(hot, c=["a", "c", "d"]) == {"c": [[1, 0, 0], [0, 0, 1], [0, 0, 0]]}
        with pytest.raises(ValueError, match="'n' is string, but its categories are int64"):
            applied(ordinal, c=["c"], n=["10"])

    @pytest.mark.parametrize("kind", [pa.timestamp("ns", "UTC"), pa.duration("ns"), pa.date32()])
    def test_times_are_categories_to_their_full_precision(self, kind):
        times = pa.array([2, 1, 2], kind)
        assert applied(LabelEncoder("t").fit(dataset(t=times)), t=times) == {"t": [1, 0, 1]}

    def test_lists_are_encoded_by_item_or_whole(self):
        rows = dataset(c=[["b", "a"], [], ["c"]])
        later = [["c", "z", "c"], ["b", "a"], []]
        expected = {
            OrdinalEncoder(["c"]): [[2, None, 2], [1, 0], []],
            OrdinalEncoder(["c"], encode_lists=False): [None, 1, 0],
            MultiHotEncoder(["c"]): [[0, 0, 2], [1, 1, 0], [0, 0, 0]],
            OneHotEncoder(["c"]): [[0, 0, 0], [0, 1, 0], [1, 0, 0]],
        }
        for encoder, encoded in expected.items():
            assert applied(encoder.fit(rows), c=later) == {"c": encoded}

    @pytest.mark.parametrize("encoder", [OrdinalEncoder, OneHotEncoder, MultiHotEncoder])
    def test_encoders_refuse_nulls(self, encoder):
        with pytest.raises(ValueError, match=r"'c', which has null.*SimpleImputer"):
            encoder(["c"]).fit(dataset(c=[1.0, 2.0, NAN]))
        with pytest.raises(ValueError, match="'c', which has null"):
            applied(encoder(["c"]).fit(dataset(c=[1, 2, 3])), c=[1, None])

    def test_every_block_gets_the_same_categorical_type(self):
        sizes = pd.CategoricalDtype(["S", "M", "L"], ordered=True)
        rows = dataset(c=["b", "b", None, "a"], size=["L", "S", "XL", "S"])
        result = Categorizer(["c", "size"], {"size": sizes}).fit_transform(rows)
        frames = list(result.iter_batches(batch_size=2, batch_format="pandas"))
        assert [frame["c"].cat.codes.tolist() for frame in frames] == [[1, 1], [-1, 0]]
        assert [frame["size"].cat.codes.tolist() for frame in frames] == [[2, 0], [-1, 0]]
        assert frames[0]["size"].dtype.ordered

    def test_the_imputer_fills_null_nan_and_missing_columns(self):
        rows = dataset(n=[1, None, 2, None], c=["b", "a", None, None], nothing=[None] * 4)
        mean = SimpleImputer(["n"]).fit(rows)
        assert applied(mean, n=[None, 7]) == applied(mean, n=[NAN, 7]) == {"n": [1.5, 7]}
        assert applied(mean, n=pa.nulls(1, pa.int64())) == {"n": [1.5]}
        assert applied(mean, other=[0]) == {"other": [0], "n": [1.5]}
        frequent = SimpleImputer(["c"], "most_frequent").fit(rows)
        assert frequent.stats_ == {"most_frequent(c)": "a"}
        assert applied(frequent, c=[None, "z"]) == {"c": ["a", "z"]}
        assert applied(frequent, c=[NAN]) == {"c": ["a"]}
        with pytest.raises(ValueError, match="nothing to fill the column 'nothing'"):
            applied(SimpleImputer(["nothing"]).fit(rows), nothing=[None])
        with pytest.raises(ValueError, match="cannot put 'x' in the column 'n'"):
            applied(SimpleImputer(["n"], "constant", "x"), n=[1, None])

    def test_a_chain_reads_once_for_all_that_do_not_depend_on_each_other(self, tmp_path):
        def noted(batch):
            with (tmp_path / "passes").open("a") as file:
                file.write("x")
            return batch

        rows = data.from_arrow(pa.table({"a": [0, 4], "b": [0, 2]})).map_batches(noted)
        last = MaxAbsScaler(["a"])
        Chain(StandardScaler(["a"]), MinMaxScaler(["b"]), last).fit(rows)
        assert (tmp_path / "passes").read_text() == "xx"
        assert last.stats_ == {"abs_max(a)": 1}

    def test_fitting_again_warns_and_leaves_earlier_datasets_alone(self):
        scaler = MaxAbsScaler(["x"])
        first = scaler.fit_transform(dataset(x=[1, 2, 4]))
        with pytest.warns(UserWarning, match="fitted before"):
            scaler.fit(dataset(x=[8, 8, 8]))
        assert first.take_batch()["x"].tolist() == [0.25, 0.5, 1]
        assert applied(scaler, x=[4]) == {"x": [0.5]}

    def test_a_users_preprocessor_works_in_its_own_format(self):
        class Centre(Preprocessor):
            def _fit(self, ds):
                self.stats_ = {"mean": ds.mean("x")}
                return self

            def _transform_pandas(self, df):
                return df.assign(x=df["x"] - self.stats_["mean"])

        chain = Chain(Centre(), MaxAbsScaler(["x"]))
        assert chain.fit_transform(dataset(x=[1, 3, 5])).take_batch()["x"].tolist() == [-1, 0, 1]
        assert chain.transform_batch({"x": np.array([7])})["x"].tolist() == [2]


@on_one_engine
@pytest.mark.usefixtures("shared_session")
def test_encoders_take_arrays_as_lists_and_refuse_mixed_types():
    rows = data.from_items([{"x": np.array(x)} for x in ([5], [7, 5])], override_num_blocks=2)
    for encoder, expected in [
        (MultiHotEncoder, [[1, 0], [1, 1]]),
        (OrdinalEncoder, [[0], [1, 0]]),
        (OneHotEncoder, [[1, 0], [0, 1]]),
    ]:
        assert [row["x"] for row in encoder(["x"]).fit_transform(rows).take_all()] == expected
    with pytest.raises(ValueError, match="'item' is python_object, and categories must be"):
        OrdinalEncoder(["item"]).fit(data.from_items([1, "a"], override_num_blocks=1))


def test_transforming_before_fitting_is_refused():
    fitted = MaxAbsScaler(["x"])
    fitted.stats_ = {"abs_max(x)": 2}
    assert applied(fitted, x=[1]) == {"x": [0.5]}
    partly = Chain(fitted, StandardScaler(["x"]))
    assert partly.fit_status() == Preprocessor.FitStatus.PARTIALLY_FITTED
    for preprocessor in (StandardScaler(["x"]), partly):
        with pytest.raises(PreprocessorNotFittedException, match=r"Call fit\(ds\) before"):
            preprocessor.transform(data.range(1))
        with pytest.raises(PreprocessorNotFittedException, match="before transform_batch"):
            applied(preprocessor, x=[1])


def test_a_frame_keeps_its_index_and_its_other_columns_and_is_not_changed():
    frame = pd.DataFrame({"a": [3, 0], "b": [4, 0], "other": [{1}, {2}]}, index=[9, 9])
    before = frame.copy()
    result = Normalizer(["a", "b"]).transform_batch(frame)
    pd.testing.assert_frame_equal(result, before.assign(a=[0.6, 0], b=[0.8, 0]))
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(("norm", "size"), [("l1", 7), ("l2", 5), ("max", 4)])
def test_rows_are_normalized_by_the_values_that_they_have(norm, size):
    found = applied(Normalizer(["a", "b"], norm), a=[3, None], b=[-4, 2])
    assert found == {"a": [3 / size, None], "b": [-4 / size, 1]}


def test_the_concatenator_stacks_in_the_order_given_and_reports_what_is_missing(caplog):
    batch = {"a": np.array([1, 2]), "b": np.array([0.5, NAN]), "v": np.ones((2, 3))}
    stacked = Concatenator(["b", "a", "absent"]).transform_batch(batch)
    assert list(stacked) == ["v", "concat_out"]
    np.testing.assert_array_equal(stacked["concat_out"], [[0.5, 1], [NAN, 2]])
    assert "leaves out ['absent']" in caplog.text
    flat = Concatenator(["a", "v"], "a", flatten=True).transform_batch(batch)
    assert flat["a"].tolist() == [[1, 1, 1, 1], [2, 1, 1, 1]]
    for concatenator, message in [
        (Concatenator(["a", "absent"], raise_if_missing=True), "no column 'absent'"),
        (Concatenator(["a", "v"]), "Pass flatten=True"),
        (Concatenator(["a", "b"], dtype=int), "'b' has null values"),
    ]:
        with pytest.raises(ValueError, match=message):
            concatenator.transform_batch(batch)


def test_an_image_transform_gets_tensors_or_else_arrays():
    def wants_an_array(image):
        if not isinstance(image, np.ndarray):
            raise TypeError
        return image[:1]

    images = np.arange(8).reshape(2, 2, 2)
    for transform, batched, expected in [
        (lambda tensor: tensor.flip(0), False, images[:, ::-1]),
        (lambda tensor: tensor.mul_(2), True, images * 2),
        (wants_an_array, False, images[:, :1]),
    ]:
        preprocessor = TorchVisionPreprocessor(["image"], transform, batched=batched)
        assert (
            preprocessor.transform_batch({"image": images})["image"].tolist() == expected.tolist()
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StandardScaler(["a", "b"], ["c"]), "a name for each"),
        (lambda: SimpleImputer(["a"], "median"), "strategy must be one of"),
        (lambda: SimpleImputer(["a"], "constant"), "needs a fill_value"),
        (lambda: OneHotEncoder(["a"], max_categories={"b": 1}), "names 'b'"),
        (lambda: RobustScaler(["a"], (25, 75)), "from 0 to 1"),
        (lambda: Normalizer(["a"]).transform_batch([1]), "not list"),
        (lambda: Preprocessor.deserialize("nonsense"), "not what Preprocessor.serialize"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
