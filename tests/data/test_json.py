"""JSON and text files as people save them, through the reader that the read tasks call."""

import datetime
import decimal
import gzip
import json

import pyarrow as pa
import pyarrow.fs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.json import ParseOptions

from sunglint.data._blocks.block import concat
from sunglint.data._sources import streams
from sunglint.data._sources.file_format import Fragment
from sunglint.data._sources.file_source import Reading
from sunglint.data._sources.json import JsonFormat
from sunglint.data._sources.text import TextFormat

ROWS = [
    {"name": "Zoë", "price": 12.5, "tags": ["a", "]"], "at": {"day": "2024-01-15T10:00:00+02:00"}},
    {"name": 'Bob "}, {\\', "price": 3, "tags": [], "at": None},
]
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False)
PRETTY = json.dumps(ROWS, ensure_ascii=False, indent=2)


@pytest.fixture(scope="module")
def blocks_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("json") / "input.json"

    def blocks_of(content, file_format):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reading = Reading(pyarrow.fs.LocalFileSystem(), file_format)
        return list(reading.read([Fragment(str(path), 0)]))

    return blocks_of


@pytest.fixture(scope="module")
def read(blocks_of):
    def read(content, options=None, encoding="utf-8"):
        return concat(blocks_of(content, JsonFormat(options, encoding, {})))

    return read


def use_tiny_chunks(monkeypatch, size=16):
    monkeypatch.setattr(streams, "CHUNK_BYTES", size)
    monkeypatch.setattr(streams, "_SEARCH_BYTES", size)


SAVED = {
    "lines": LINES,
    "array": ARRAY,
    "pretty array": PRETTY,
    "pretty objects": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "objects on one line": LINES.replace("\n", ""),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "crlf": PRETTY.replace("\n", "\r\n"),
    "no last newline": LINES.rstrip(),
    "byte-order mark": ARRAY.encode("utf-8-sig"),
    "a mark on each line": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "utf-16": PRETTY.encode("utf-16"),
    "utf-16 with no mark": LINES.encode("utf-16-le"),
    "comma after the last item": f"{ARRAY[:-1]},]",
    "gzip with no extension": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("chunked", [False, True], ids=["at once", "in chunks"])
@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_as_the_clean_one_however_it_was_saved(read, monkeypatch, form, chunked):
    if chunked:
        use_tiny_chunks(monkeypatch)
    table = read(SAVED[form])
    assert (table.to_pylist(), table["price"].type) == (ROWS, pa.float64())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES.encode("cp1252"), r"not valid utf8 text near .*Zo.*encoding='cp1252'"),
        (LINES[:-10], r"not valid JSON at line 2.*cut short"),
        (ARRAY[:-10], r"not valid JSON at line 1.*cut short"),
        (ARRAY[:-1], r"ends before its array is closed"),
        ("{\"a\": 1}\n\n{'a': 2}\n", r"not valid JSON at line 3: Expecting property name"),
        ('[\n{"a": 1},\n// two\n{"a": 2}]', r"not valid JSON at line 3"),
        ("[1, 2]", r"has 1 at line 1, where a row should be an object"),
        ('{"id": -100000000000000000000}', r"-100000000000000000000 in the column 'id'"),
        ('{"x": NaN}{"x": true}', r"column 'x': number and boolean"),
        ("null\n", r"has null at line 1, where a row should be an object"),
        ('{"a": 1}\n[2]\n', r"has \[2\] at line 2, where a row should be an object"),
        ('{"a": 1}\n{"a": "x"}\n', r"column 'a': number and string.*explicit_schema"),
        ('{"a": 1, "a": 2}\n', r"/a\) was specified twice"),
        (
            '{"id": 18446744073709551615}',
            r"18446744073709551615 in the column 'id'.*explicit_schema",
        ),
        ('{"x": [0.5, 9007199254740993]}', r"9007199254740993 in the column 'x'.*rounded"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"input\.json .*{message}"):
        read(content)


def test_the_options_that_the_errors_name_work(read):
    assert read(LINES.encode("cp1252"), encoding="cp1252").to_pylist() == ROWS
    only_b = ParseOptions(pa.schema({"b": pa.int8()}), unexpected_field_behavior="ignore")
    assert read('{"a": 1, "b": 1}\n{"a": "x"}', only_b).to_pydict() == {"b": [1, None]}
    types = {"id": pa.decimal128(38, 0), "hash": pa.uint64(), "at": pa.timestamp("s")}
    content = json.dumps([{"id": 10**30, "hash": 2**64 - 1, "at": "2024-01-15"}])
    assert read(content, ParseOptions(pa.schema(types))).to_pylist() == [
        {"id": decimal.Decimal(10**30), "hash": 2**64 - 1, "at": datetime.datetime(2024, 1, 15)}
    ]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('{"x": NaN}{"x": -Infinity}{"x": null}', "{'x': [nan, -inf, None]}"),
        ('{"x": 9007199254740993}{"x": null}', "{'x': [9007199254740993, None]}"),
        ('{"x": 1e30, "id": 9007199254740993}', "{'x': [1e+30], 'id': [9007199254740993]}"),
        ('{"a": 1}\n{"b": 2}', "{'a': [1, None], 'b': [None, 2]}"),
        ('{"a": [null, null]}\n{"a": [null, 1]}', "{'a': [[None, None], [None, 1]]}"),
        ('{"a": [null, null]}\n{"a": [null]}', "{'a': [[None, None], [None]]}"),
        (
            '{"s": "NaN", "x": [NaN, 1], "id": 9223372036854775807}',
            "{'s': ['NaN'], 'x': [[nan, 1.0]], 'id': [9223372036854775807]}",
        ),
        ("[]", "{}"),
        ("", "{}"),
    ],
)
def test_odd_values_arrive_as_they_are(read, content, columns):
    assert repr(read(content).to_pydict()) == columns


def test_a_late_row_widens_every_block_of_its_file(blocks_of, monkeypatch):
    use_tiny_chunks(monkeypatch, 64)
    content = '{"x": 1, "s": {"a": null}}\n' * 20 + '{"x": 0.5, "s": {"a": 1, "b": true}, "y": ""}'
    blocks = blocks_of(content, JsonFormat(None, "utf-8", {}))
    inner = pa.struct({"a": pa.int64(), "b": pa.bool_()})
    assert len(blocks) > 1
    assert {b.schema for b in blocks} == {pa.schema({"x": "float64", "s": inner, "y": "string"})}
    with pytest.raises(ValueError, match=r"input\.json .*'x'"):
        blocks_of(f'{content}\n{{"x": "one"}}', JsonFormat(None, "utf-8", {}))


def test_rows_that_are_wrapped_in_an_object_are_pointed_out(read, caplog):
    assert read('{"data": [{"a": 1}]}').to_pylist() == [{"data": [{"a": 1}]}]
    assert "add .flat_map(lambda row: row['data'])" in caplog.text
    assert read('{"x": {"0": 1, "1": 2}}').num_rows == 1
    assert "pass orient='records'" in caplog.text


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text('[]{},"\\\n é', max_size=8), min_size=1, max_size=6),
    indent=st.sampled_from([None, 0, 2]),
    as_array=st.booleans(),
    chunk=st.integers(4, 40),
)
def test_any_text_survives_any_cut(read, texts, indent, as_array, chunk):
    rows = [{"text": text, "inner": [{"text": text}] * 2} for text in texts]
    values = [rows] if as_array else rows
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_tiny_chunks(monkeypatch, chunk)
        assert read(content).to_pylist() == rows


@pytest.mark.parametrize("chunk", [4, 5, 7, 1000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_gives_the_same_lines_however_it_was_saved(
    blocks_of, monkeypatch, ending, encoding, chunk
):
    use_tiny_chunks(monkeypatch, chunk)
    lines = ["Zoë \u2028 x", "", "  ", "\tlast "]
    for last in (ending, ""):
        content = (ending.join(lines) + last).encode(encoding)
        for drop, expected in ((False, lines), (True, lines[::3])):
            found = concat(blocks_of(content, TextFormat("utf-8", drop, {})))
            assert found.to_pydict() == {"text": expected}


def test_text_in_another_encoding_names_the_option(blocks_of):
    with pytest.raises(ValueError, match=r"input\.json is not valid.*encoding='cp1252'"):
        blocks_of(b"Zo\xeb", TextFormat("utf-8", True, {}))
    assert blocks_of(b"Zo\xeb", TextFormat("cp1252", True, {}))[0].to_pylist() == [{"text": "Zoë"}]


@pytest.mark.parametrize("content", [LINES, PRETTY])
def test_a_file_cut_anywhere_inside_a_row_or_its_array_is_refused(read, content):
    for end in range(1, len(content.rstrip())):
        if not LINES.startswith(f"{content[:end].rstrip()}\n"):
            with pytest.raises(ValueError, match=r"input\.json "):
                read(content[:end])
