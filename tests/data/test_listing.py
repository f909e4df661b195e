"""Which files a read takes, in what order, and what their paths say."""

import os
import sys

import fsspec
import pytest

from sunglint.data._sources.file_format import Fragment
from sunglint.data._sources.file_shuffle import shuffled
from sunglint.data._sources.files import FileSet
from sunglint.data.datasource import (
    FileShuffleConfig,
    Partitioning,
    PathPartitionFilter,
    PathPartitionParser,
)

NAMES = ["a.csv", "b[1].csv", "c.txt", "_SUCCESS", "x/d.CSV.GZ", "x/y/e.csv", "_tmp/f.csv"]
NAMES += ["x/_g.csv"]


@pytest.fixture(params=["local", "fsspec"])
def listed(request, tmp_path):
    filesystem = fsspec.filesystem("memory") if request.param == "fsspec" else None
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        if filesystem:
            filesystem.pipe(str(tmp_path / name), b"")

    def listed(*patterns, **options):
        files = FileSet.parse(
            [tmp_path / each for each in patterns], filesystem, ["csv"], **options
        )
        return [file.path.removeprefix(f"{tmp_path}/") for file in files.list()]

    return listed


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["a.csv", "b[1].csv", "x/d.CSV.GZ", "x/y/e.csv"]),
        ("**", ["a.csv", "b[1].csv", "x/d.CSV.GZ", "x/y/e.csv"]),
        ("*", ["a.csv", "b[1].csv", "x/d.CSV.GZ", "x/y/e.csv"]),
        ("*.csv", ["a.csv", "b[1].csv"]),
        ("**/*.csv", ["a.csv", "b[1].csv", "x/y/e.csv"]),
        ("*/y/?.csv", ["x/y/e.csv"]),
        ("b[1].csv", ["b[1].csv"]),
        ("*.txt", ["c.txt"]),
        ("_tmp", ["_tmp/f.csv"]),
        ("**/_*.csv", ["x/_g.csv"]),
    ],
)
def test_a_pattern_finds_the_same_files_on_any_filesystem(listed, pattern, expected):
    assert listed(pattern) == expected


def test_a_missing_path_is_named_unless_it_is_to_be_passed_over(listed, tmp_path):
    for missing in ("gone.csv", "gone*.csv"):
        with pytest.raises(FileNotFoundError, match=rf"no file or folder at {tmp_path}/gone"):
            listed("a.csv", missing)
        assert listed(missing, "a.csv", ignore_missing=True) == ["a.csv"]
    skipped = [tmp_path / "gone.csv", tmp_path / "x/y/e.csv"]
    assert listed("gone.csv", "x", skip_paths=skipped) == ["x/d.CSV.GZ"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows no such name")
@pytest.mark.parametrize("name", [b"caf\xe9.csv", b"caf\xe9/b.csv"])
def test_a_name_that_is_not_utf8_is_named_if_it_is_to_be_read(tmp_path, name):
    def listed(pattern, **options):
        return [
            file.path for file in FileSet.parse(tmp_path / pattern, None, "csv", **options).list()
        ]

    for unwanted in (b"caf\xe9.txt", b".caf\xe9.csv"):
        (tmp_path / os.fsdecode(unwanted)).touch()
    (good := tmp_path / "a.csv").touch()
    assert listed("") == listed("*.csv") == [str(good)]

    (bad := tmp_path / os.fsdecode(name)).parent.mkdir(exist_ok=True)
    bad.touch()
    for pattern in ("", "**/*.csv", bad):
        with pytest.raises(ValueError, match=rf"{tmp_path}/caf\\xe9.* is not UTF-8. Rename it"):
            listed(pattern)
    assert listed("", skip_paths=bad) == [str(good)]


def test_a_filter_that_keeps_nothing_says_so(listed):
    with pytest.raises(ValueError, match=r"keeps none of the 4 files.*field_types"):
        listed("", path_filter=PathPartitionFilter.of(lambda values: values.get("year") == 2024))


@pytest.mark.parametrize(
    ("scheme", "path", "values"),
    [
        (Partitioning("hive"), "/d/a=1/b=x%2Fy/c=/n=1.csv", {"a": "1", "b": "x/y", "c": ""}),
        (Partitioning("hive"), "/a=__HIVE_DEFAULT_PARTITION__/f", {"a": None}),
        (Partitioning("hive", "/run=7"), "/run=7/a=1/f", {"a": "1"}),
        (Partitioning("hive", "/run"), "/runs/a=1/f", {}),
        (Partitioning("hive", null_fallback="none"), "/a=none/f", {"a": None}),
        (
            Partitioning("hive", None, None, {"a": int, "b": bool}),
            "a=1/b=True/f",
            {"a": 1, "b": True},
        ),
        (Partitioning("dir", "s3://k:secret@b/d/", [None, "kind"]), "b/d/x/cat/f", {"kind": "cat"}),
    ],
)
def test_folders_give_their_values(scheme, path, values):
    assert PathPartitionParser(scheme)(path) == values
    assert "secret" not in repr(scheme)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (
            Partitioning("hive", field_types={"a": int}),
            r"'x' for 'a', which field_types says is int",
        ),
        (Partitioning("hive", field_names=["b"]), r"partitioned by \['a'\]"),
        (Partitioning("dir", field_names=["b"]), r"is in 2 folders.*base_dir"),
    ],
)
def test_folders_that_do_not_fit_the_scheme_are_named(scheme, message):
    with pytest.raises(ValueError, match=rf"/d/a=x/f .*{message}"):
        PathPartitionParser(scheme)("/d/a=x/f")


def test_a_seed_fixes_the_order_of_each_execution_and_files_stay_whole():
    fragments = [Fragment(str(n // 2), 0, position=n % 2) for n in range(40)]
    first, again, second = (shuffled(fragments, FileShuffleConfig(1), n) for n in (0, 0, 1))
    assert fragments != first == again != second
    assert sorted(first) == sorted(fragments)
    assert [each.position for each in first] == [0, 1] * 20
    fixed = FileShuffleConfig(1, reseed_after_execution=False, small_chunks_shuffle=True)
    assert shuffled(fragments, fixed, 0) == shuffled(fragments, fixed, 1)
    assert [each.position for each in shuffled(fragments, fixed, 0)] != [0, 1] * 20
