"""A framework that is missing or too old is an error that says what to install."""

import subprocess
import sys

import pytest

from sunglint.train._frameworks import require_framework

PARTS = {
    "huggingface.transformers": "transformers",
    "lightgbm": "lightgbm",
    "lightning": "lightning",
    "torch": "torch",
    "xgboost": "xgboost",
}
IMPORT_EACH = f"""
import importlib
for part in {list(PARTS)}:
    try:
        importlib.import_module("sunglint.train." + part)
    except ImportError as error:
        print(error)
"""


def errors(folder, first_line=""):
    command = [sys.executable, "-c", first_line + IMPORT_EACH]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def install(folder, module, version, distribution=None):
    distribution = distribution or module
    (folder / f"{module}.py").write_text("")
    record = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")


def test_each_missing_framework_says_what_to_install(tmp_path):
    absent = [*PARTS.values(), "pytorch_lightning"]
    said = errors(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    assert [(line.split()[0], line.rpartition(": ")[2]) for line in said] == [
        (f"sunglint.train.{part}", f"pip install {name}") for part, name in PARTS.items()
    ]


def test_each_old_framework_is_named_with_its_version(tmp_path):
    for module in (*PARTS.values(), "pytorch_lightning"):
        install(tmp_path, module, "0.9")
    for line, name in zip(errors(tmp_path), PARTS.values(), strict=True):
        assert f'but 0.9 is installed. Upgrade it with: pip install "{name}>=' in line


def test_an_old_build_under_another_name_is_found(tmp_path, monkeypatch):
    install(tmp_path, "xgboost", "1.7.6", "xgboost-cpu")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r'1\.7\.6 is installed.*pip install "xgboost-cpu>='):
        require_framework("It", "xgboost")


def test_train_imports_no_framework_until_it_is_used():
    program = "import sys, sunglint.train.v2; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "sunglint.train" in loaded
    assert not {*PARTS.values(), "accelerate", "pytorch_lightning"} & set(loaded)
