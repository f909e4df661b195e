"""What is public stays as it is, and a user's own code type-checks."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

# The libraries are not read, since their dependencies would take mypy a minute.
MYPY_SETTINGS = """
[mypy]
strict = true
follow_imports = silent
[mypy-sunglint.data.*,sunglint.engines.*,sunglint.serve.*,sunglint.train.*,sunglint.util.*]
follow_imports = skip
"""


def differences(promised, actual):
    def name(line):
        return re.split(r"\(| = | is | class\b", line)[0]

    gone = {name(line): line for line in sorted(set(promised) - set(actual))}
    new = {name(line): line for line in sorted(set(actual) - set(promised))}
    return [
        *(f"removed: {line}" for key, line in gone.items() if key not in new),
        *(f"changed: {line}\n     to: {new[key]}" for key, line in gone.items() if key in new),
        *(f"added:   {line}" for key, line in new.items() if key not in gone),
    ]


def test_a_difference_is_told_as_removed_changed_or_added():
    assert differences(["a()", "b(x)", "c"], ["b(x, y)", "c", "d class"]) == [
        "removed: a()",
        "changed: b(x)\n     to: b(x, y)",
        "added:   d class",
    ]


def test_the_public_names_and_signatures_are_those_in_the_snapshot():
    actual = subprocess.check_output([sys.executable, HERE / "public_api.py"], text=True)
    promised = (HERE / "public_api.txt").read_text()
    if found := differences(promised.splitlines(), actual.splitlines()):
        advice = (
            "What is removed or changed may break users, and what is added is promised for ever.\n"
            "If this is meant, run: "
            "python tests/promises/public_api.py > tests/promises/public_api.txt"
        )
        pytest.fail("\n".join([*found, "", advice]), pytrace=False)


def test_a_users_program_type_checks_and_its_faults_are_caught(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    command = [sys.executable, "-m", "mypy", HERE / "typed_program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_that_program_runs_as_its_types_say(session):
    runpy.run_path(str(HERE / "typed_program.py"))["main"]()
