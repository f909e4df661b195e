"""The manual is true: its programs run, its configs and commands are valid, its links lead on.

Each block of Python is a whole program. Those of docs/frameworks.md run from tests/frameworks.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer

from sunglint.cli import COMMANDS
from sunglint.cli.app import build_app
from sunglint.serve._files.config import check_config
from sunglint.serve._files.document import read_document
from tests.ports import reserve_port

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
FRAMEWORKS = ROOT / "docs" / "frameworks.md"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SHELLS = ("sh", "console")


def blocks(pages, *languages):
    """Each fenced block in those languages, after its place, such as "core.md:6"."""
    for page in pages:
        text = page.read_text()
        for found in FENCE.finditer(text):
            if found[1] in languages:
                line = text.count("\n", 0, found.start()) + 1
                yield f"{page.name}:{line}", textwrap.dedent(found[2])


def programs(pages):
    return [
        pytest.param(program, id=place, marks=[pytest.mark.ray] * ('engine="ray"' in program))
        for place, program in blocks(pages, "python")
    ]


def run_as_a_reader_would(program, folder):
    """The one change is to ports, which another test or the developer may be using."""
    program = re.sub(r"(?<=port=)[1-9]\d+", lambda _: str(reserve_port()), program)
    if "route_prefix=None" not in program:
        start = f'serve.start(http_options={{"port": {reserve_port()}}})'
        program = re.sub(r"(?m)^( *)(?=[\w =]*serve\.run\()", rf"\1{start}\n\1", program, count=1)
    (folder / "main.py").write_text(program)
    environment = os.environ | {"SUNGLINT_HOME": str(folder / "home")}
    ended = subprocess.run(
        [sys.executable, "main.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize("program", programs(page for page in PAGES if page != FRAMEWORKS))
def test_a_program_in_the_manual_runs_without_a_warning(program, tmp_path):
    said = run_as_a_reader_would(program, tmp_path).stderr.splitlines()
    # Serve's log, a slow dataset's progress and the count of bad rows are no complaints.
    expected = r"(\(.*?\) )?INFO |The dataset(, after| finished) |Map\S+ (is setting|set aside) "
    assert [line for line in said if not re.match(expected, line)] == []


@pytest.mark.parametrize(
    "text", [pytest.param(text, id=place) for place, text in blocks(PAGES, "yaml")]
)
def test_a_config_in_the_manual_is_valid(text, tmp_path):
    (path := tmp_path / "config.yaml").write_text(text)
    document = read_document(str(path))
    if "apiVersion" not in document.data:  # Only a cluster can say more of Kubernetes' files.
        assert check_config(document).applications


def parser():
    """The real command line, with all that would act taken out."""

    def disarm(command):
        command.callback = None
        for parameter in command.params:
            if parameter.is_eager or "completion" in parameter.name:
                parameter.callback = None
        for subcommand in getattr(command, "commands", {}).values():
            disarm(subcommand)
        return command

    return disarm(typer.main.get_command(build_app(COMMANDS)))


def sunglint_commands(script):
    """The arguments of each `sunglint` in a script or a transcript."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.findall(r"(?:^|\$ |\$\(|[|&;] )(?:\w+=\S+ )*sunglint +([^)]*)", line):
            words = shlex.split(command, comments=True)
            ends = [at for at, word in enumerate(words) if re.match(r"[|&>]|2>", word)]
            yield words[: min(ends, default=None)]


def test_every_command_in_the_manual_parses():
    command, faults = parser(), []
    lines = [(at, each) for at, text in blocks(PAGES, *SHELLS) for each in sunglint_commands(text)]
    for place, arguments in lines:
        if arguments[0] == "run":
            continue  # The rest of its line is the program's.
        try:
            command.main(arguments, "sunglint", standalone_mode=False)
        except Exception as error:
            faults.append(f"{place}: sunglint {shlex.join(arguments)}: {error!r}")
    assert len(lines) >= 20
    assert faults == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_dead_link_unknown_make_target_or_unchecked_block(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)
    assert {found[1] for found in FENCE.finditer(text)} <= {"python", "yaml", *SHELLS, "text", ""}


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [page for page in pages if f"]({page})" not in readme] == []
