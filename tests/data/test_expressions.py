"""What expressions compute, and how they are read from text. No session is needed."""

import datetime
import functools
import operator
import pickle
from decimal import Decimal
from fractions import Fraction
from math import inf, nan

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from sunglint.core.pickling import dumps
from sunglint.data._expressions.evaluation import evaluate, holds
from sunglint.data._expressions.parsing import parse
from sunglint.data.datatype import DataType
from sunglint.data.expressions import col, download, lit, star, udf

x, y = col("x"), col("y")
NOON = datetime.datetime(2024, 2, 29, 12, 40, 5)
UNSIGNED = pa.array([2**64 - 1, 3], pa.uint64())


def values(expression, *columns):
    return evaluate(expression, pa.table(dict(zip("xy", columns, strict=False)))).to_pylist()


def cases(*rows):
    return pytest.mark.parametrize(
        ("expression", "columns", "expected"),
        [pytest.param(row[0], row[1:-1], row[-1], id=repr(row[0])) for row in rows],
    )


@cases(
    (x + y, [1, None], [2, 3], [3, None]),
    (10 - x * 2, [1, 7], [8, -4]),
    (np.float64(0.5) * x, [3], [1.5]),
    (x / 2, [7, -7], [3, -3]),
    (x // 2, [7, -7], [3, -3]),
    (x % 3, [7, -7], [1, -1]),
    (x / 2.0, [7, -7], [3.5, -3.5]),
    (x // 2, [7.0, -7.0], [3.0, -4.0]),
    (x % 3, [7.0, -7.0], [1.0, 2.0]),
    (x / 0, [1.0, -1.0, 0.0], [inf, -inf, nan]),
    (x / y, [None, 4], [0, 2], [None, 2]),
    (x % 10, [2**60 + 1], [7]),
    (x % 10, UNSIGNED, [5, 3]),
    (x + 1, [2**63 - 1], [-(2**63)]),
    (x * 0.5, [2**60], [2.0**59]),
    (x + "!", ["a", None], ["a!", None]),
    ("<" + x + y, pa.array(["a"]).dictionary_encode(), pa.array(["b"], "large_string"), ["<ab"]),
    (lit(3) + 1, [0, 0], [4, 4]),
    (-x, [1, None], [-1, None]),
    (x**y, [2, 3], [3, 0], [8, 1]),
    (x.round(), [0.5, 1.5, 2.5], [0.0, 2.0, 2.0]),
    (x.floor() + x.ceil() * 10 + x.trunc() * 100, [-1.5], [-112.0]),
    (x.ln(), [1, 0, -1], [0.0, -inf, nan]),
    (x.log10() + x.log2() + x.exp() * 0, [1], [0.0]),
    (x.abs() * 10 + x.sign(), [-2], [19]),
    (x.cast(DataType.int32(), safe=False), [1.9], [1]),
    (1 + x * 2, pa.array([2**62], pa.uint64()), [2**63 + 1]),
    (x - 5, pa.array([3], pa.uint64()), [-2]),
    (x.cast(DataType.float64()), ["1.5", None], [1.5, None]),
)
def test_arithmetic_gives_rays_values(expression, columns, expected):
    assert repr(values(expression, *columns)) == repr(expected)


@pytest.mark.parametrize("digits", [(5, 2), (38, 9)], ids=str)
@pytest.mark.parametrize("other", [2, Decimal("0.4")], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod"])
def test_decimals_of_any_width_are_computed_exactly(name, other, digits):
    compute, prices = getattr(operator, name), [Decimal("7.50"), Decimal("-7.25")]
    column = pa.array(prices, pa.decimal128(*digits))
    expected = [compute(Fraction(price), Fraction(other)) for price in prices]
    assert list(map(Fraction, values(compute(x, other), column))) == expected


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "asin", "acos", "atan", "exp", "log2"])
def test_maths_agrees_with_numpy(name):
    expected = getattr(np, {"asin": "arcsin", "acos": "arccos", "atan": "arctan"}.get(name, name))(
        0.5
    )
    assert values(getattr(x, name)(), [0.5]) == [pytest.approx(expected)]


@cases(
    (x > 1, [2.0, nan, None], [True, False, None]),
    (x != x, [2.0, nan, None], [False, True, None]),
    (x > 0.5, [2**60 + 1], [True]),
    (x > 3, UNSIGNED, [True, False]),
    (x == 2**64 - 1, UNSIGNED, [True, False]),
    (x > y, UNSIGNED, [-1, 4], [True, False]),
    (x >= NOON, pa.array([NOON], pa.timestamp("ns")), [True]),
    (x & y, [None, None, True], [False, True, True], [False, None, True]),
    (x | y, [None, None, False], [False, True, False], [None, True, False]),
    (x | y, [None], [True], [True]),
    (~x, [True, None], [False, None]),
    (x.is_null(), [nan, None], [False, True]),
    (x.is_not_null(), [nan, None], [True, False]),
    (x.is_nan(), [nan, inf, None], [True, False, None]),
    (x.is_inf(), [nan, inf], [False, True]),
    (x.is_finite(), [nan, inf, 1], [False, False, True]),
    (x.is_in([1]), [1, 2, None], [True, False, False]),
    (x.not_in([1]), [1, 2, None], [False, True, True]),
    (x.is_in({None, 2}), [1, 2, None], [False, True, True]),
    (x.is_in([]), [1, None], [False, False]),
    (x.is_in([nan, 0.0]), [-nan, -0.0, 1.0], [True, True, False]),
    (x.is_in(np.array([1.5, 2.0])), [2**60 + 1, 2], [False, True]),
    (x.is_in([3, -1]), UNSIGNED, [False, True]),
    (x.is_in("ab"), ["ab", "a"], [True, False]),
    (x.is_in([NOON]), [NOON.date()], [False]),
    (x.is_in([datetime.datetime(2024, 2, 29), None]), [NOON.date(), None], [True, True]),
)
def test_conditions_treat_null_as_unknown_and_nan_as_a_value(expression, columns, expected):
    assert values(expression, *columns) == expected


@cases(
    (x.str.len() * 10 + x.str.byte_len(), ["é", None], [12, None]),
    (x.str.upper() + x.str.swapcase() + x.str.reverse(), ["aB"], ["ABAbBa"]),
    (x.str.title() + x.str.capitalize() + x.str.lower(), ["a B"], ["A BA ba b"]),
    (x.str.upper(), pa.array(["a"]).dictionary_encode(), ["A"]),
    (x.str.upper(), pa.array(["a"], pa.string_view()), ["A"]),
    (x.str.upper(), [None], [None]),
    (x.str.contains("B", ignore_case=True), ["ab", "a."], [True, False]),
    (x.str.starts_with("a") & x.str.ends_with("c"), ["abc", "ab"], [True, False]),
    (x.str.match("a%"), ["ab", "ba"], [True, False]),
    (x.str.match_regex("^a.$"), ["ab", "abc"], [True, False]),
    (x.str.find("b") * 10 + x.str.count("b"), ["abb"], [12]),
    (x.str.find_regex("[bc]") * 10 + x.str.count_regex("[bc]"), ["abc"], [12]),
    (x.str.slice(1, 3), ["abcd"], ["bc"]),
    (x.str.replace(".", "-", max_replacements=1), ["a.b."], ["a-b."]),
    (x.str.replace_regex(r"(\d)", r"<\1>"), ["a1"], ["a<1>"]),
    (x.str.replace_slice(0, 1, "zz"), ["ab"], ["zzb"]),
    (x.str.split(","), ["a,b"], [["a", "b"]]),
    (x.str.split_regex(r"\d"), ["a1b"], [["a", "b"]]),
    (x.str.split_whitespace().list[1], ["a  b"], ["b"]),
    (x.str.extract(r"(?P<n>\d+)").struct["n"], ["a12", "b"], ["12", None]),
    (x.str.repeat(2), ["ab"], ["abab"]),
    (x.str.lpad(2, "0") + x.str.rpad(2) + x.str.center(3, "*"), ["1"], ["011 *1*"]),
    (x.str.pad(3, ".", side="left"), ["1"], ["..1"]),
    (x.str.strip() + x.str.lstrip(" a") + x.str.rstrip(), [" ab "], ["abb  ab"]),
    (x.list.len(), [[1, 2], [], None], [2, 0, None]),
    (x.list[1:], [[1, 2, 3], []], [[2, 3], []]),
    (x.list.sort(), [[3, None, 1], None, [], [2, 0]], [[1, 3, None], None, [], [0, 2]]),
    (x.list.sort("descending", "at_start"), [[1, None, 3]], [[None, 3, 1]]),
    (x.list.sort(), pa.array([[9, 9], [2, 1], None], pa.list_(pa.int8(), 2))[1:], [[1, 2], None]),
    (x.list.flatten(), [[[1], None, [2, 3]], None, [], [[4]]], [[1, 2, 3], None, [], [4]]),
    (x.struct["a"] + x.struct[1], [{"a": 1, "b": 2}, None], [3, None]),
    (x.dt.year() * 10000 + x.dt.month() * 100 + x.dt.day(), [NOON], [20240229]),
    (x.dt.hour() * 10000 + x.dt.minute() * 100 + x.dt.second(), [NOON], [124005]),
    (x.dt.strftime("%d/%m"), [NOON], ["29/02"]),
    (x.dt.floor("month"), [NOON], [datetime.datetime(2024, 2, 1)]),
    (x.dt.ceil("day"), [NOON], [datetime.datetime(2024, 3, 1)]),
    (x.dt.round("hour"), [NOON], [datetime.datetime(2024, 2, 29, 13)]),
)
def test_text_lists_structs_and_times_have_functions(expression, columns, expected):
    assert values(expression, *columns) == expected


@pytest.mark.parametrize(
    "kind", ["alpha", "alnum", "digit", "decimal", "numeric", "space", "lower", "upper", "title"]
)
def test_classes_of_text_are_pythons(kind):
    texts = ["ab", "AB", "Ab", "a1", "12", "²", " ", "", "é"]
    expected = [getattr(text, f"is{kind}")() for text in texts]
    assert values(getattr(x.str, f"is_{kind}")(), texts) == expected


@pytest.mark.parametrize(
    ("expression", "column", "error", "message"),
    [
        (col("xx") + 1, [1], KeyError, r"^There is no column 'xx'. Did you mean 'x'\?$"),
        (1 + 6 // x, [1, 0], ValueError, r"^6 // col\('x'\) cannot be computed: divide by zero"),
        (x % 0, [1], ValueError, "divide by zero"),
        (x > 1, ["a"], TypeError, r"col\('x'\) > 1 cannot be computed from string and int64"),
        (x > 1, pa.array([], "string"), TypeError, "from string and int64"),
        (x + "a", [1], TypeError, "Text can be added only to text"),
        (x.cast(DataType.int8()), [300], ValueError, r"cast\(int8\) cannot be computed: .*300"),
        (x.abs(), [-(2**63)], ValueError, "overflow"),
        (x.list[1], [[1]], ValueError, "out of bounds"),
        (x.list.flatten(), [[1]], TypeError, "from list<item: int64>"),
        (x.struct["nmae"], [{"name": 1}], ValueError, "Did you mean 'name'"),
        (x.str.match_regex("("), ["a"], ValueError, "Invalid regular expression"),
    ],
)
def test_an_error_names_the_part_that_failed(expression, column, error, message):
    with pytest.raises(error, match=message):
        values(expression, column)


@cases(
    (x.is_in([]), ["a", None], [False, False]),
    (x.not_in([None]), ["a", None], [True, False]),
    (x.is_in([2**64 - 1, 4]), UNSIGNED, [True, False]),
    (x.is_in(UNSIGNED), UNSIGNED, [True, True]),
    (parse(f"x in [{2**64 - 1}]"), UNSIGNED, [True, False]),
    (x.is_in(pd.Series([1, None], dtype="Int64")), [1, 2, None], [True, False, True]),
    (x == pd.NaT, [NOON], [None]),
    (x == np.datetime64("2024-02-29"), [NOON.date()], [True]),
    (x > np.datetime64("2024-02-29T12:40"), [NOON], [True]),
    (x + np.timedelta64(1, "D"), [NOON], [NOON + datetime.timedelta(1)]),
)
def test_a_constant_may_be_empty_huge_missing_or_in_any_unit(expression, columns, expected):
    assert values(expression, *columns) == expected


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_a_pandas_time_keeps_its_nanoseconds(zone):
    early, late = (pd.Timestamp(NOON, tz=zone) + pd.Timedelta(ns, "ns") for ns in (0, 1))
    column = pa.array([early, late], pa.timestamp("ns", zone))
    for condition in (x == late, x.is_in([late]), x.is_in(column[1:]), x - (late - early) == early):
        assert values(condition, column) == [False, True]


@pytest.mark.parametrize(
    "expression",
    [x.str.replace("", "-"), *map(x.str.split_regex, ["", r"\s*", r"\b", "^", ",|$", "(?m)$"])],
    ids=repr,
)
def test_a_pattern_that_matches_nothing_is_refused_rather_than_followed_for_ever(expression):
    with pytest.raises(ValueError, match=r"must not be empty|at least one character"):
        values(expression, ["a b"])


def test_a_namespace_is_not_an_endless_sequence():
    with pytest.raises(TypeError, match="not iterable"):
        iter(x.list)


def test_an_empty_numpy_array_is_not_held_to_its_type():
    assert values(x.str.upper() == "A", np.array([])) == []


def test_constants_cannot_fail_where_there_is_no_row():
    assert values(lit(3) % 0, []) == []


def test_a_filter_needs_a_condition():
    with pytest.raises(TypeError, match=r"true or false for each row, and col\('x'\) gives int64"):
        holds(x, pa.table({"x": [1]}))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: 0 < x < 5, TypeError, "Use &, | and ~"),
        (lambda: x > 1 & y > 1, TypeError, "brackets"),
        (lambda: x.isnull(), AttributeError, "Did you mean 'is_null'"),
        (lambda: x.str.startswith("a"), AttributeError, "Did you mean 'starts_with'"),
        (lambda: x.str.contains(y), TypeError, "takes constants"),
        (lambda: x.is_in(y), TypeError, "use join"),
        (lambda: x.cast("int"), TypeError, "DataType.int64"),
        (lambda: x.cast(DataType(object)), TypeError, "has no Arrow type"),
        (lambda: x + object(), TypeError, "cannot be a constant"),
        (lambda: star() + 1, TypeError, "all columns"),
        (lambda: download("x").is_null(), TypeError, "a column by itself"),
        (lambda: x.dt.floor("days"), ValueError, "days"),
        (lambda: x.list.sort("up"), ValueError, "'ascending' or 'descending'"),
        (lambda: col(0), TypeError, "must be a str"),
        (lambda: udf(len), TypeError, "return_dtype="),
    ],
)
def test_a_mistake_in_building_is_refused_at_once(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_an_expression_of_any_depth_can_be_sent_and_computed():
    total = functools.reduce(operator.add, [x] * 3000)
    assert values(pickle.loads(dumps(total)), [2]) == [6000]
    assert len(repr(total)) <= 200


def test_a_part_that_is_used_twice_is_computed_once():
    doubled = x
    for _ in range(60):
        doubled = doubled + doubled
    assert values(pickle.loads(dumps(doubled)), [1]) == [2**60]


@pytest.mark.parametrize("wrap", [lambda a: a, np.asarray, pd.Series])
def test_a_udf_is_given_arrow_columns_and_python_constants(wrap):
    @udf(return_dtype=DataType.int64())
    def scale(column, by, *, plus):
        assert isinstance(by, int)
        return wrap(pc.add(pc.multiply(column, by), plus))

    assert repr(scale(x, 10, plus=y)) == "scale(col('x'), 10, plus=col('y'))"
    assert values(scale(x, 10, plus=y) + 1, [1, 2], [3, 4]) == [14, 25]


def test_a_udfs_constants_may_be_any_object():
    apply = udf(DataType.int64())(lambda fn, column, table: fn(table[np.asarray(column)]))
    assert values(apply(np.negative, x, table=np.array([5, 6])), [1, 0]) == [-6, -5]


def test_a_udf_is_not_called_without_rows_and_its_type_is_the_declared_one():
    never = udf(DataType.float32())(lambda column: 1 / 0)
    assert evaluate(never(x), pa.table({"x": [1]})[:0]).type == pa.float32()


@pytest.mark.parametrize(
    ("result", "message"), [([1, 2], "returned a list"), (np.ones(3), "3 values for 2 rows")]
)
def test_a_udf_must_return_a_column(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        values(udf(DataType.int64())(lambda column: result)(x), [1, 2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" x > -1.5", x > -1.5),
        ("x == 'a' and not y or x != y", (x == "a") & ~y | (x != y)),
        ("0 <= x < y", (lit(0) <= x) & (x < y)),
        ("x % 2 + -y * 3 == 0", x % 2 + -y * 3 == 0),
        ("x in [1, -2, None]", x.is_in([1, -2, None])),
        ("x not in ('a',)", x.not_in(["a"])),
        ("is_null(x) or is_nan(y)", x.is_null() | y.is_nan()),
        ("is_valid(x) and is_in(y, [1])", x.is_not_null() & y.is_in([1])),
        ("sepal.length.cm >= 2", col("sepal.length.cm") >= 2),
    ],
)
def test_text_is_read_as_python(text, expected):
    assert repr(parse(text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "invalid syntax. It is written as in Python"),
        ("", "invalid syntax"),
        ("(x > 1) & (y > 1)", "Write `and` for &"),
        ("x is None", r"Write is_null\(column\)"),
        ("x in [a]", "a is not a constant. Text needs quotes"),
        ("x in y", "list of constants"),
        ("isnull(x)", "Did you mean 'is_null'"),
        ("is_null(x, y)", "takes one argument, not 2"),
        ("x[0] > 1", r"x\[0\] is not supported"),
        ("x.lower() == 'a'", "is not supported"),
        pytest.param("not " * 5000 + "x", "nested too deeply", id="deep"),
    ],
)
def test_text_that_cannot_be_read_says_why(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_text_is_never_run(tmp_path):
    with pytest.raises(ValueError, match="there is no function 'open'"):
        parse(f"open({str(tmp_path / 'made')!r}, 'w')")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (DataType.list(DataType.bool()), pa.list_(pa.bool_())),
        (DataType.struct([("a", DataType(int))]), pa.struct({"a": pa.int64()})),
        (DataType.from_numpy("float32"), pa.float32()),
        (DataType.temporal("timestamp", tz="UTC"), pa.timestamp("us", "UTC")),
    ],
)
def test_a_data_type_stands_for_an_arrow_type(given, expected):
    assert given.to_arrow_dtype() == expected


def test_a_constant_keeps_its_nanoseconds_on_its_way_to_a_worker():
    times = pa.array([4, 0], pa.time64("ns"))
    assert values(pickle.loads(dumps(x == times[0])), times) == [True, False]
