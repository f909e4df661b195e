"""`sunglint run` starts a program as `python` does. Most tests run both, and compare."""

import os
import py_compile
import signal
import subprocess
import sys
import sysconfig
import textwrap
import zipapp

import pytest

PYTHON = [sys.executable]
SUNGLINT_RUN = [sys.executable, "-m", "sunglint", "run"]

DESCRIBE_ITSELF = """\
'The docstring.'
import sys
def annotated(x: int): ...
print(__name__, __doc__, __package__, __spec__ and __spec__.name, globals().get("__file__"))
print(sys.argv, sys.path[0], type(__builtins__), annotated.__annotations__)
print(vars(sys.modules["__main__"]) is globals())
"""


@pytest.fixture
def launch(tmp_path):
    def launch(command, *arguments, stdin="", **variables):
        done = subprocess.run(
            [*command, *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            input=stdin,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout, done.stderr

    return launch


@pytest.fixture
def programs(tmp_path):
    """The same program, in every form that `python` can start."""
    (tmp_path / "my app").mkdir()
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import sys; print('importing', sys.argv)")
    for name in ("top.py", "-odd.py", "my app/__main__.py", "package/__main__.py", "package/a.py"):
        (tmp_path / name).write_text(DESCRIBE_ITSELF)
    (tmp_path / "link.py").symlink_to(tmp_path / "package/a.py")
    zipapp.create_archive(tmp_path / "my app", tmp_path / "app.pyz")
    py_compile.compile(tmp_path / "top.py", tmp_path / "compiled.pyc")


@pytest.mark.usefixtures("programs")
@pytest.mark.parametrize(
    "program",
    [
        ["top.py"],
        ["package/../top.py"],
        ["link.py"],
        ["--", "-odd.py"],
        ["compiled.pyc"],
        ["my app"],
        ["app.pyz"],
        ["-m", "top"],
        ["-mtop"],
        ["-m", "package"],
        ["-m", "package.a"],
        pytest.param(["-c", DESCRIBE_ITSELF], id="-c"),
        ["-"],
    ],
    ids=" ".join,
)
def test_a_program_sees_what_it_would_see_under_python(launch, program):
    arguments = [*program, "--help", "-m", "--", "", "two words"]
    expected = launch(PYTHON, *arguments, stdin=DESCRIBE_ITSELF)
    assert expected[0] == 0
    assert launch(SUNGLINT_RUN, *arguments, stdin=DESCRIBE_ITSELF) == expected


@pytest.mark.usefixtures("programs")
def test_the_installed_command_behaves_the_same(launch):
    command = [os.path.join(sysconfig.get_path("scripts"), "sunglint"), "run"]
    assert launch(command, "-m", "top", "x") == launch(PYTHON, "-m", "top", "x")


@pytest.mark.usefixtures("programs")
@pytest.mark.parametrize("program", ["top.py", "my app"])
def test_isolated_mode_keeps_its_meaning(launch, program):
    isolated = [sys.executable, "-I"]
    assert launch(isolated, "-m", "sunglint", "run", program) == launch(isolated, program)


ENDINGS = {
    "a status": ("raise SystemExit(7)", 7),
    "a message": ("raise SystemExit('no input')", 1),
    "an error": ("def inner():\n    raise ValueError('bad') from KeyError(1)\ninner()", 1),
    "an OSError": ("open('absent')", 1),
    "bad syntax": ("x = = 1", 1),
    "Ctrl-C": ("import atexit\natexit.register(print, 'bye')\nraise KeyboardInterrupt", -2),
    "its own hook": (
        "import sys, traceback\n"
        "sys.excepthook = lambda *error: print(traceback.format_exception(*error))\n"
        "1 / 0",
        1,
    ),
    "a thread that outlives it": (
        "import pickle, threading\n"
        "class Point: ...\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    print(pickle.loads(pickle.dumps(Point)))\n"
        "threading.Thread(target=late).start()",
        0,
    ),
}


@pytest.mark.parametrize(("source", "status"), ENDINGS.values(), ids=ENDINGS)
def test_a_program_ends_as_it_would_under_python(launch, tmp_path, source, status):
    (tmp_path / "program.py").write_text(source + "\n")
    expected = launch(PYTHON, "program.py")
    assert expected[0] == status
    assert launch(SUNGLINT_RUN, "program.py") == expected


@pytest.mark.parametrize(
    "content",
    ["\ufeffprint(ascii('é'))\r\n".encode(), "# coding: latin-1\nprint(ascii('é'))".encode("l1")],
    ids=["byte order mark and CRLF", "declared encoding"],
)
def test_a_script_is_decoded_as_python_decodes_it(launch, tmp_path, content):
    (tmp_path / "program.py").write_bytes(content)
    assert launch(SUNGLINT_RUN, "program.py") == (0, "'\\xe9'\n", "")


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 5)],
)
def test_signals_reach_the_program(number, status):
    source = textwrap.dedent("""
        import signal, sys, time
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        print("ready", flush=True)
        for _ in range(600):
            time.sleep(0.1)
    """)
    with subprocess.Popen([*SUNGLINT_RUN, "-c", source], stdout=subprocess.PIPE) as program:
        assert program.stdout.readline() == b"ready\n"
        program.send_signal(number)
        assert program.wait() == status


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "There is no program to run."),
        (["-m"], 2, "-m needs a value."),
        (["-u", "program.py"], 2, "has no option -u."),
        (["absent.py"], 2, "Cannot open absent.py: No such file or directory."),
        (["."], 1, ". has no __main__.py to run."),
        (["-m", "absent"], 1, "No module named absent."),
        (["-m", "absent.py"], 1, "To run a file, leave out -m."),
        (["-m", "email"], 1, "No module named email.__main__."),
        (["-m", ".relative"], 2, "needs a module's full name"),
        (["-m", "sys"], 1, "sys has no Python code to run."),
    ],
)
def test_what_cannot_start_is_explained_in_one_line(launch, arguments, status, message):
    code, output, errors = launch(SUNGLINT_RUN, *arguments)
    assert (code, output, errors.count("\n")) == (status, "", 1)
    assert message in errors


def test_a_package_that_fails_to_import_keeps_its_traceback(launch, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import absent_dependency")
    code, _, errors = launch(SUNGLINT_RUN, "-m", "package.tool")
    assert code == 1
    assert '__init__.py", line 1' in errors
    assert errors.endswith("No module named 'absent_dependency'\n")


@pytest.mark.parametrize("setting", [("SUNGLINT_ENGINE", "ray"), ("RAY_ADDRESS", "127.0.0.1:1")])
def test_the_ray_engine_is_refused_with_the_way_forward(launch, setting):
    code, output, errors = launch(SUNGLINT_RUN, "-c", "print('ran')", **dict([setting]))
    assert (code, output, errors.count("\n")) == (1, "", 1)
    assert "sunglint migrate" in errors
    assert f"unset {setting[0]}" in errors


def test_naming_the_embedded_engine_overrides_a_ray_address(launch):
    variables = {"SUNGLINT_ENGINE": "embedded", "RAY_ADDRESS": "127.0.0.1:1"}
    assert launch(SUNGLINT_RUN, "-c", "print('ran')", **variables) == (0, "ran\n", "")


def test_pytest_runs_tests_that_import_ray(launch, tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import pytest, ray\n"
        "@ray.remote\n"
        "def name(): return ray.__name__\n"
        "def test_alias(): assert ray.get(name.remote()) == 'sunglint'\n"
        "def test_optional(): pytest.importorskip('ray.tune')\n"
        "def test_broken(): assert 1 == 2\n"
    )
    code, output, _ = launch(SUNGLINT_RUN, "-m", "pytest", "-q", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert code == 1
    assert "1 failed, 1 passed, 1 skipped" in output


def test_it_loads_neither_typer_nor_the_other_commands(launch):
    loaded = launch(SUNGLINT_RUN, "-c", "import sys; print(*sys.modules)")[1].split()
    assert not {"typer", "click", "rich"} & set(loaded)
    commands = {name for name in loaded if name.startswith("sunglint.cli.")}
    assert commands == {"sunglint.cli.errors", "sunglint.cli.run"}
