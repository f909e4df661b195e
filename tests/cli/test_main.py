"""What all commands share: help, completion, the version, and exit statuses."""

import os
import re
import shlex
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import typer

import sunglint
from sunglint import cli
from sunglint.cli.app import build_app
from sunglint.cli.errors import CommandError
from sunglint.history.folders import STORE_FILE
from sunglint.history.home import history_dir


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


def commands_under(command, *path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands_under(each, *path, name)


def parse(command, arguments):
    """Check a command line as Typer would, and run nothing."""
    if arguments[0] == "run":  # Its options are Python's and the program's.
        arguments = ["run", "--", *arguments[1:]]
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(command.name, arguments)


def test_every_command_is_explained_in_its_help_and_the_manual_and_its_examples_parse(capsys):
    root = typer.main.get_command(build_app(cli.COMMANDS))
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    for path, command in commands_under(root):
        with pytest.raises(SystemExit, match="0"):
            root.main([*path, "--help"], "sunglint", terminal_width=78)
        output = capsys.readouterr().out
        summaries = output.partition("Commands:\n")[2].splitlines()
        assert [line for line in summaries if line.endswith("...")] == []
        assert [each.name for each in command.params if not (each.help or each.hidden)] == []
        name = " ".join(["sunglint", *path])
        assert "Example" in output, name
        examples = re.findall(r"sunglint [^&\n]*", command.help.partition("Example")[2])
        assert any(each.startswith(name) for each in examples), name
        for example in examples:
            assert " ".join(example.split()) in " ".join(output.split())
            parse(root, shlex.split(example)[1:])
        if not hasattr(command, "commands"):
            assert f"| `{' '.join(path)}` |" in manual


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_is_offered_commands_options_resources_and_sessions(
    invoke, monkeypatch, tmp_path, shell
):
    def offered(line):
        monkeypatch.setenv("_TYPER_COMPLETE_ARGS", line)
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
        status, output, errors = invoke()
        assert (status, errors) == (0, "")
        return re.findall(r"""^(?:_arguments '\*: :\(\()?"?([\w-]+)""", output, re.MULTILINE)

    monkeypatch.setenv("SUNGLINT_HOME", str(tmp_path))
    for name in ("yesterday", "$(odd)"):
        Path(history_dir(), name).mkdir(parents=True)
        Path(history_dir(), name, STORE_FILE).touch()
    monkeypatch.setenv("_SUNGLINT_COMPLETE", f"complete_{shell}")
    monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")
    assert offered("sunglint --version se") == ["sessions", "serve"]
    assert offered("sunglint serve run --route") == ["--route-prefix"]
    assert offered("sunglint list pla") == ["placement-groups"]
    assert offered("sunglint status --format j") == ["json"]
    assert offered("sunglint status --session ") == ["yesterday"]


def test_the_script_for_bash_completes_in_bash():
    script = """
        eval "$(sunglint --show-completion)"
        COMP_WORDS=(sunglint serve re) COMP_CWORD=2
        $(complete -p sunglint | sed 's/.*-F //')
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    asked = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert (asked.stdout, asked.stderr) == ("replay\n", "")


@pytest.mark.parametrize(
    "line",
    [
        "--show-completion zsh",
        "sessions --format json list",
        "logs task 1 --id 2",
        "serve start --proxy-location everywhere",
        "serve run main:app --app-dir /no/such/folder",
        "list tasks --limit -1",
    ],
)
def test_bad_usage_ends_with_2_and_names_the_option(invoke, line):
    status, output, errors = invoke(*line.split())
    assert (status, output) == (2, "")
    assert re.search(r"--[\w-]+", line)[0] in errors


@pytest.mark.parametrize("arguments", [["--version"], ["migrate", "program.py"]])
def test_a_closed_pipe_ends_a_command_quietly(arguments, tmp_path, monkeypatch):
    """The first command's output is still in its buffer when it returns."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "program.py").write_text("import ray\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "sunglint", *arguments]
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_ctrl_c_ends_with_130_in_a_command_and_at_a_question(
    invoke, add_command_that_raises, monkeypatch
):
    add_command_that_raises(KeyboardInterrupt())
    assert invoke("fail") == (130, "", "")
    monkeypatch.setattr(sys.modules["sunglint.cli.fail"], "it", lambda: typer.confirm("Sure?"))
    interrupted = types.SimpleNamespace(readline=lambda: signal.default_int_handler(2, None))
    monkeypatch.setattr(sys, "stdin", interrupted)
    assert invoke("fail")[0] == 130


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


def test_a_missing_file_is_named_without_an_error_number(invoke):
    said = "sunglint: /no/such/trace.csv: No such file or directory.\n"
    assert invoke("serve", "replay", "/no/such/trace.csv") == (1, "", said)


def test_a_bug_keeps_its_traceback(add_command_that_raises, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    add_command_that_raises(KeyError("bug"))
    with pytest.raises(KeyError, match="bug"):
        cli.main(["fail"])
