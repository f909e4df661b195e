"""CSV files as people save them, through the reader that the read tasks call."""

import bz2
import datetime
import gzip
import io

import pyarrow as pa
import pyarrow.fs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, write_csv

from sunglint.data._blocks.block import concat
from sunglint.data._sources import streams
from sunglint.data._sources.csv import CsvFormat
from sunglint.data._sources.csv_file import CsvOptions
from sunglint.data._sources.file_format import Fragment
from sunglint.data._sources.file_source import Reading

CLEAN = "name,price,qty\nZoë,12.5,3\nBob,0.25,1200\n"
ROWS = [{"name": "Zoë", "price": 12.5, "qty": 3}, {"name": "Bob", "price": 0.25, "qty": 1200}]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")

    def read(content, name="input.csv", read=None, parse=None, convert=None):
        path = folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        reading = Reading(pyarrow.fs.LocalFileSystem(), CsvFormat(CsvOptions(read, parse, convert)))
        return concat(list(reading.read([Fragment(str(path), 0)])))

    return read


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "excel unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "sep line": f"sep=;\n{GERMAN}",
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "lines of spaces": CLEAN.replace("3\n", "3\n   \n"),
    "rows of empty cells": ",,\n" + CLEAN.replace("3\n", "3\n,,\n") + ",,\n",
    "rows of spaces in cells": CLEAN.replace("3\n", "3\n , ,  \n"),
    "title": f"Sales report\n{CLEAN}",
    "title with a comma": f"Sales, by customer\n\n{CLEAN}",
    "quoted title": f'"Sales, by customer"\n\n{CLEAN}\n',
    "quoted text": '"name","price","qty"\n"Zoë",12.5,3\n\n"Bob",0.25,1200\n',
    "padded title": f"Sales report,,\n,,\n{CLEAN}",
    "title and semicolons": f"Umsatz, nach Kunde\n{GERMAN}",
    "delimiter ends each line": CLEAN.replace("\n", ",\n"),
    "gzip with no extension": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_as_the_clean_one_however_it_was_saved(read, form, caplog, capfd):
    assert read(SAVED[form]).to_pylist() == ROWS
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def test_an_upper_case_extension_still_names_the_compression(read):
    assert read(bz2.compress(CLEAN.encode()), name="INPUT.CSV.BZ2").to_pylist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), r"not valid utf8.*encoding='cp1252'"),
        (b"name,n\n" + b"Bob,1\n" * 20_000 + b"Zo\xeb,2\n", r"not valid utf8.*encoding='cp1252'"),
        ("a;b\nx;1,234\ny;12\n", r"'1,234' in the column 'b'.*decimal_point"),
        ("a;b\nx;1.200\ny;12\n", r"'1.200' in the column 'b'.*column_types"),
        ("0,0,5,13\n0,0,0,12\n", r"no header.*autogenerate_column_names"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", r"no header.*autogenerate_column_names"),
        ("a,a\n1,2\n", r"more than one column named 'a'"),
        ("Staff\nfirst,last\nAda,King\nBob,Ray\n", r"title or a header.*skip_rows=1"),
        ("tags\na;b\nc;d\n", r"title or a header.*delimiter=','"),
        ("a,b\n1,2\n3,4,5\n6,7\n", r"Expected 2 columns, got 3.*invalid_row_handler"),
        ('a,b\n1,"open\n2,x\n3,y\n', r"quote that is never closed.*quote_char"),
        ('a,b\n1,"5 inch\n2,x\n', r"quote that is never closed"),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', r"looks like JSON. Use read_json"),
        (CLEAN + CLEAN, r"repeats its header"),
        (b"PK\x03\x04rest", r"Excel workbook"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_doubtful_file_is_refused_with_its_name_the_cause_and_the_option(read, content, message):
    with pytest.raises(ValueError, match=rf"input\.csv .*{message}"):
        read(content)


def test_a_truncated_archive_is_named(read):
    with pytest.raises(OSError, match=r"cut\.csv\.gz cannot be read"):
        read(gzip.compress((CLEAN + "x,1,2\n" * 1000).encode())[:-20], name="cut.csv.gz")


def test_the_options_that_the_errors_name_work(read):
    assert read(CLEAN.encode("cp1252"), read=ReadOptions(encoding="cp1252")).to_pylist() == ROWS
    decimals = read("a;b\nx;1,234\n", convert=ConvertOptions(decimal_point=","))
    assert decimals.to_pydict() == {"a": ["x"], "b": [1.234]}
    points = read("a;b\nx;1.200\n", convert=ConvertOptions(column_types={"b": "float64"}))
    assert points.to_pydict() == {"a": ["x"], "b": [1.2]}
    headless = read("0,5\n0,7\n", read=ReadOptions(autogenerate_column_names=True))
    assert headless.to_pydict() == {"f0": [0, 0], "f1": [5, 7]}
    assert read("7,5\n0,7\n", read=ReadOptions(skip_rows=0)).to_pydict() == {"7": [0], "5": [7]}
    titled = read("Staff\nfirst,last\nAda,King\n", read=ReadOptions(skip_rows=1))
    assert titled.to_pydict() == {"first": ["Ada"], "last": ["King"]}
    single = read("tags\na;b\nc;d\n", parse=ParseOptions(delimiter=","))
    assert single.to_pydict() == {"tags": ["a;b", "c;d"]}
    inches = read('a,b\n1,"5\n2,x\n', parse=ParseOptions(quote_char=False))
    assert inches.to_pydict() == {"a": [1, 2], "b": ['"5', "x"]}


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ('a,b\n1,"two\nlines\n"\n', {"a": [1], "b": ["two\nlines\n"]}),
        ("a,b\nNA,NA\n,\n1,2\n", {"a": [None, 1], "b": [None, 2]}),
        ("a,b\n1,x;y;z\n2,u;v;w\n", {"a": [1, 2], "b": ["x;y;z", "u;v;w"]}),
        ("id\n12345678901234567890123\n1\n", {"id": ["12345678901234567890123", "1"]}),
        ("0,1\n0.5,1.5\n", {"0": [0.5], "1": [1.5]}),
        ("land,2019,2020\nPeru,1,2\n", {"land": ["Peru"], "2019": [1], "2020": [2]}),
        (",a\n0,7\n1,8\n", {"": [0, 1], "a": [7, 8]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,b", {"a": [], "b": []}),
        ("", {}),
    ],
)
def test_files_that_only_look_odd_are_read_as_they_are(read, content, columns):
    assert read(content).to_pydict() == columns


@pytest.mark.parametrize("held", [True, False], ids=["held in memory", "parsed twice"])
@pytest.mark.parametrize(
    ("usual", "late", "first", "last"),
    [
        ("1", "0.5", 1.0, 0.5),
        ("1", "x", "1", "x"),
        ("1", "99999999999999999999", "1", "99999999999999999999"),
        ("", "7", None, 7),
        (
            "2024-01-15",
            "2024-01-15 10:00:00",
            *(datetime.datetime(2024, 1, 15, h) for h in (0, 10)),
        ),
    ],
)
def test_a_late_value_widens_its_whole_column(read, monkeypatch, held, usual, late, first, last):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(streams, "KEPT_BYTES", 2**30 if held else 0)
    values = read("k,v\n" + f"a,{usual}\n" * 1000 + f",\nb,{late}\n")["v"].to_pylist()
    assert values == [first] * 1000 + [last]
    assert type(values[0]) is type(first)


def test_a_late_decimal_comma_is_found_too(read, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1024)
    start = "k;v\n" + "a;1\n" * 1000
    assert read(f"{start}b;0,5\n")["v"].to_pylist() == [1] * 1000 + [0.5]
    with pytest.raises(ValueError, match="'1,500' in the column 'v'"):
        read(f"{start}b;1,500\n")


def test_codes_that_lose_their_zeros_are_warned_of_unless_their_type_is_given(read, caplog):
    as_text = ConvertOptions(column_types={"zip": "string"})
    assert (read("zip\n01234\n", convert=as_text).to_pylist(), caplog.text) == (
        [{"zip": "01234"}],
        "",
    )
    assert read("zip\n01234\n").to_pylist() == [{"zip": 1234}]
    assert "'zip' is read as integers, so '01234' loses its form" in caplog.text


def test_a_type_that_the_user_chose_is_never_widened(read):
    with pytest.raises(ValueError, match=r"input\.csv.*int64.*'0\.5'"):
        read("v\n1\n0.5\n", convert=ConvertOptions(column_types={"v": "int64"}))


def test_a_row_is_blank_only_if_the_columns_left_out_are_too(read):
    table = read("a,b\n1,\n,\n2,5\n", convert=ConvertOptions(include_columns=["b"]))
    assert table.to_pydict() == {"b": [None, 5]}


@pytest.mark.parametrize("odd", ['"1,234.5"', "$12", "Total", "#DIV/0!"])
def test_numbers_that_had_to_stay_text_are_warned_of(read, caplog, odd):
    text = odd.strip('"')
    assert read(f"k,v\na,1\nb,2\nc,{odd}\n")["v"].to_pylist() == ["1", "2", text]
    assert f"the column 'v' is read as text, since {text!r}" in caplog.text


@pytest.mark.parametrize(
    ("last", "advice"),
    [
        ("Total,12.75,1203\n,,", "row['name'] != 'Total'"),
        (",GRAND TOTAL:,1203", "row['price'] != 'GRAND TOTAL:'"),
        ("Total Recall,1,2", None),
        ("Total,1,2\nEve,1,2", None),
    ],
)
def test_a_last_row_of_totals_is_kept_and_warned_of(read, caplog, last, advice):
    assert read(f"{CLEAN}{last}\n").num_rows > len(ROWS)
    assert advice in caplog.text if advice else not caplog.text


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text(' ab,;\t|"\né', max_size=6).map("x{}".format), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_delimiter(read, texts, delimiter):
    def cell(text):
        return '"{}"'.format(text.replace('"', '""')) if set(text) & {delimiter, *'"\n'} else text

    lines = [f"n{delimiter}text", *(f"{n}{delimiter}{cell(t)}" for n, t in enumerate(texts))]
    assert read("\n".join(lines)).to_pydict() == {"n": list(range(len(texts))), "text": texts}


def test_a_word_far_below_the_first_numbers_is_warned_of(read, caplog):
    assert read("k,v\n" + "a,1\n" * 2000 + "b,NA\nc,oops\n")["v"][-1].as_py() == "oops"
    assert "the column 'v' is read as text, since 'oops'" in caplog.text


def test_a_title_that_could_be_the_header_is_not_skipped_in_silence(read, caplog):
    content = "name,\nbob,x\nal,3\n"
    read(content)
    assert "'name' is skipped as a title, and the header is ['bob', 'x']" in caplog.text
    assert read(content, read=ReadOptions(skip_rows=0))["name"].to_pylist() == ["bob", "al"]


@pytest.mark.parametrize(("last", "value"), [("1" * 23, "1" * 23), ("1e30", 1e30)])
def test_an_integer_beyond_64_bits_is_not_rounded_however_late_it_comes(read, last, value):
    table = read("k,v\n" + "a,1\n" * 600 + f"b,\nc,{last}\n")
    assert table["v"][-1].as_py() == value


@pytest.mark.parametrize(
    "columns",
    [
        {"code": ["007", "12", None, "1"], "x": [float("nan"), None, None, 0.5]},
        {"a": ["NA", "", None], "b": ["x", None, "y"]},
        {"n": [1, None, 3]},
        {"s": ["a", None, ""]},
    ],
)
def test_quotes_tell_text_from_numbers_and_nulls_in_what_arrow_wrote(read, columns):
    written = io.BytesIO()
    write_csv(pa.table(columns), written)
    assert repr(read(written.getvalue()).to_pydict()) == repr(columns)


def test_quotes_around_every_cell_say_nothing_of_types(read):
    assert read('"a","b"\n"1",""\n"2","0.5"\n,\n').to_pydict() == {"a": [1, 2], "b": [None, 0.5]}
