"""Reading a `runtime_env`."""

import json
from importlib import metadata

import pytest

from sunglint.core.environment import (
    expand_variables,
    overlay,
    parse_environment,
    unmet_requirements,
)
from sunglint.core.specs import Environment
from sunglint.runtime_env import RuntimeEnv


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "requirements.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_environment({"pip": path}).pip

    return read


def test_paths_are_made_absolute_and_a_module_stands_for_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parsed = parse_environment({"working_dir": ".", "py_modules": [json], "env_vars": {"A": ""}})
    assert parsed == Environment((("A", ""),), str(tmp_path.resolve()), (json.__path__[0],))


def test_variables_merge_and_other_fields_are_replaced():
    parent = Environment((("A", "1"), ("B", "1")), "/p", ("/m",), ("p",), preload=("torch",))
    child = Environment((("B", "2"),), "/c")
    assert overlay(parent, child) == Environment((("A", "1"), ("B", "2")), "/c", ("/m",), ("p",))


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"conda": "base"}, "does not support.*'conda'"),
        ({"workingdir": "."}, "Did you mean 'working_dir'"),
        ({"working_dir": "/no/such"}, "/no/such does not exist"),
        ({"working_dir": __file__}, "must be a folder"),
        ({"working_dir": "s3://bucket/code.zip"}, "local paths"),
        ({"py_modules": "package"}, "must be a list"),
        ({"env_vars": {"PORT": 80}}, "'PORT'.*must be a str"),
        ({"env_vars": {"A=B": ""}}, "'A=B'"),
        ({"env_vars": ["A"]}, "env_vars"),
        ({"pip": ["numpy=1"]}, "'numpy=1' is not a requirement"),
        ({"pip": [1]}, "list of requirements"),
        ({"pip": {"package": ["numpy"]}}, "packages"),
        ({"pip": ["numpy"], "uv": ["pandas"]}, "not both"),
        ({"pip": "/"}, "cannot be read"),
    ],
)
def test_a_bad_field_is_refused_by_name(environment, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RuntimeEnv(**environment)


def test_a_bad_variables_value_stays_out_of_the_message():
    with pytest.raises(ValueError, match="TOKEN") as caught:
        parse_environment({"env_vars": {"TOKEN": "secret\0"}})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_requirements_file_is_read_however_it_was_saved(read, encoding, newline):
    text = "numpy>=1\t# café\n\n  # comment\npandas == 2.0 \n"
    assert read(text.replace("\n", newline).encode(encoding)) == ("numpy>=1", "pandas==2.0")


def test_hashes_continuations_and_download_options_are_passed_over(read):
    text = (
        "--index-url https://example.invalid/simple\n-f ./wheels\n--pre\n"
        "numpy==2.0 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11\n"
        "# a comment does not continue \\\n"
        "pan\\\ndas --config-settings=a=b\n"
    )
    assert read(text) == ("numpy==2.0", "pandas")


@pytest.mark.parametrize("option", ["-r ", "-r", "--requirement ", "--requirement="])
def test_an_included_file_is_found_beside_the_one_that_includes_it(read, tmp_path, option):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "base.txt").write_text("numpy\n-r ../requirements.txt")
    assert read(f"{option}more/base.txt\npandas") == ("numpy", "pandas")


@pytest.mark.parametrize("line", ["-e .", "--editable .", "./wheels/a.whl", "-c pins.txt"])
def test_a_line_that_cannot_be_checked_is_refused_with_its_place(read, line):
    with pytest.raises(ValueError, match=r"requirements\.txt, line 3") as caught:
        read(f"numpy \\\n >=1\n{line}")
    assert repr(line) in str(caught.value)


def test_each_unmet_requirement_is_named_with_what_is_installed():
    wanted = ("pytest>=1", "PyTest<1", "absent-package", "absent-too; python_version < '3'")
    assert unmet_requirements(wanted) == [
        f"PyTest<1 ({metadata.version('pytest')} is installed)",
        "absent-package (not installed)",
    ]


def test_what_an_extra_needs_is_required_too(tmp_path, monkeypatch):
    (info := tmp_path / "shop-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(
        "Name: shop\nVersion: 1.0\n"
        "Requires-Dist: absent-package; extra == 'web'\n"
        "Requires-Dist: shop[all,web]; extra == 'all'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert unmet_requirements(("shop",)) == []
    assert unmet_requirements(("shop[all]",)) == ["absent-package (not installed)"]


def test_variables_expand_as_in_ray():
    variables = (("A", "${PATH}:$PATH"), ("B", "${UNSET}|$UNSET|${lower}|$"))
    expanded = expand_variables(variables, {"PATH": "/bin"})
    assert expanded == {"A": "/bin:/bin", "B": "|$UNSET|${lower}|$"}
