"""What all commands share: help, the version, and how errors end."""

import sys
import types

import pytest

import sunglint
from sunglint import cli
from sunglint.cli.errors import CommandError


@pytest.fixture
def invoke(capsys):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main(list(arguments))
        return ended.value.code, *capsys.readouterr()

    return invoke


@pytest.fixture
def add_command_that_raises(monkeypatch):
    def add(error):
        def command():
            raise error

        monkeypatch.setitem(sys.modules, "sunglint.cli.fail", types.SimpleNamespace(it=command))
        monkeypatch.setitem(cli.COMMANDS, "fail", "fail:it")

    return add


def test_the_help_lists_every_command(invoke):
    status, output, _ = invoke("--help")
    listed = [line.split()[0] for line in output.partition("Commands:\n")[2].splitlines()]
    assert (status, sorted(listed)) == (0, sorted(cli.COMMANDS))


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_commands_help_has_an_example(invoke, command):
    status, output, _ = invoke(command, "--help")
    assert status == 0
    assert f"sunglint {command}" in " ".join(output.partition("Example")[2].split())


def test_the_version_is_shown(invoke):
    assert invoke("--version") == (0, f"sunglint {sunglint.__version__}\n", "")


def test_a_misspelt_command_is_bad_usage_with_a_suggestion(invoke):
    status, _, errors = invoke("runn")
    assert status == 2
    assert "Did you mean 'run'?" in errors


@pytest.mark.parametrize(
    ("error", "status"),
    [(CommandError("It failed.", 3), 3), (ConnectionError("It failed."), 1)],
)
def test_an_expected_error_is_one_line(invoke, add_command_that_raises, error, status):
    add_command_that_raises(error)
    assert invoke("fail") == (status, "", "sunglint: It failed.\n")


def test_a_bug_keeps_its_traceback(add_command_that_raises, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    add_command_that_raises(KeyError("bug"))
    with pytest.raises(KeyError, match="bug"):
        cli.main(["fail"])
