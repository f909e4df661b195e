"""`sunglint migrate` changes imports, keeps every other byte, and lists what is not supported."""

import codecs
import json
import os
import subprocess
import sys

import pytest

from sunglint.cli import main


@pytest.fixture
def migrate(tmp_path, monkeypatch, capsysbinary):
    """`migrate(*arguments)` returns the status, the diff, and the lines of standard error."""
    monkeypatch.chdir(tmp_path)

    def migrate(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["migrate", *arguments])
        out, err = capsysbinary.readouterr()
        return ended.value.code, out, err.decode().splitlines()

    return migrate


@pytest.fixture
def rewritten(migrate, tmp_path):
    def rewritten(content, name="job.py"):
        (tmp_path / name).write_bytes(content)
        migrate(name, "--write")
        return (tmp_path / name).read_bytes()

    return rewritten


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import ray", "import sunglint as ray"),
        ("import ray as r", "import sunglint as r"),
        ("import os,  ray ,sys # ray", "import os,  sunglint as ray ,sys # ray"),
        ("import ray.util", "import sunglint.util, sunglint as ray"),
        ("import ray\nimport ray.util", "import sunglint as ray\nimport sunglint.util"),
        ("import ray.util as u", "import sunglint.util as u"),
        ("from ray import (\n  get,\n)", "from sunglint import (\n  get,\n)"),
        ("from \\\n  ray . util import queue", "from \\\n  sunglint.util import queue"),
        ("from ray.data.read_api import x", "from sunglint.data import x"),
        ("from ray.train.v2.api import x", "from sunglint.train import x"),
        ("x = 'é😀'; import ray", "x = 'é😀'; import sunglint as ray"),
        ("def f():\n\timport ray\n\f\n", "def f():\n\timport sunglint as ray\n\f\n"),
        ("'\u2028'\nimport ray", "'\u2028'\nimport sunglint as ray"),
    ],
)
def test_each_form_of_import_binds_the_same_name_afterwards(rewritten, before, after):
    assert rewritten(before.encode()) == after.encode()
    assert rewritten(after.encode()) == after.encode()


def test_what_only_looks_like_an_import_of_ray_stays(rewritten):
    text = b'import array, rays, x.ray\nfrom .ray import a\nfrom x import ray\n"""\nimport ray\n"""'
    assert rewritten(text) == text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding", "first_line", "word"),
    [
        (b"", "utf-8", "#", "café"),
        (codecs.BOM_UTF8, "utf-8", "import ray", "café"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "#", "café"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "#", "café"),
        (b"", "cp1252", "# -*- coding: cp1252 -*-", "“café”"),
        (b"", "cp1252", "# saved by Notepad", "“café”"),
        (b"", "shift_jis", "# coding: shift_jis", "ソ表"),
    ],
)
def test_every_other_byte_stays(rewritten, newline, bom, encoding, first_line, word):
    text = newline.join([first_line, f"x = '{word}'; import ray  ", "", f"# {word}"])
    expected = text.replace("import ray", "import sunglint as ray")
    assert rewritten(bom + text.encode(encoding)) == bom + expected.encode(encoding)


@pytest.mark.parametrize("layout", [{"indent": 1}, {"ensure_ascii": False}])
def test_a_notebook_keeps_its_layout_outputs_and_magics(rewritten, migrate, tmp_path, layout):
    def notebook(imported, origin):
        cells = [
            {"cell_type": "markdown", "source": ["import ray"], "metadata": {"source": "web"}},
            {"cell_type": "code", "source": ["%pip install ray\n", f'"é😀"; import {imported}']},
            {"cell_type": "code", "source": "%%bash\nimport ray", "outputs": ["import ray"]},
            {"cell_type": "code", "source": f"from {origin} import get\nawait x\nray.nothing()"},
        ]
        return json.dumps({"cells": cells}, **layout).encode()

    assert rewritten(notebook("ray", "ray"), "a.ipynb") == notebook("sunglint as ray", "sunglint")
    (tmp_path / "a.ipynb").write_bytes(notebook("ray", "ray"))
    assert migrate("a.ipynb")[2][0] == "a.ipynb:cell 4:3: ray.nothing is not supported"


def test_without_write_it_only_shows_a_diff(migrate, tmp_path):
    (tmp_path / "job.py").write_bytes(b"import ray\r\nray.init()")
    assert migrate("job.py") == (
        0,
        b"--- job.py\n+++ job.py\n@@ -1,2 +1,2 @@\n-import ray\r\n+import sunglint as ray\r\n"
        b" ray.init()\n\\ No newline at end of file\n",
        ["1 of 1 file would change. Add --write to change them."],
    )
    assert (tmp_path / "job.py").read_bytes() == b"import ray\r\nray.init()"


PROGRAM = """\
import importlib
import ray
import ray.tune
from ray import serve, workflow
from ray.util.joblib import register_ray

ray.init("ray://head:10001", local_mode=True, logging_level="info", job_config=None)

@ray.remote(num_returns="dynamic", runtime_env={"conda": "x", "env_vars": {}})
def f(ray):
    return ray.direction

f.options(object_store_memory=1).remote(ray.experimental.x)
rows = ray.data.read_csv("x.csv")
(rows.map_batches(f, num_cpus=1)
    .to_spark())
serve.deployment(num_replicas="auto", gang_scheduling_config=1)
importlib.import_module("ray.util")
ray.get(ray.put(1), timeout=1)
rows.groupby("key").count().groupby("count()").median()
"""


def test_each_use_of_what_is_not_supported_is_listed_with_its_line(migrate, tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    status, _, lines = migrate("job.py")
    assert status == 1
    assert lines[:-1] == [
        "job.py:3: ray.tune is not supported",
        "job.py:4: ray.workflow is not supported",
        "job.py:5: ray.util.joblib is not supported",
        "job.py:7: Ray Client (a ray:// address) is not supported",
        "job.py:7: ray.init(local_mode=...) is not supported",
        "job.py:9: num_returns='dynamic' is not supported",
        "job.py:9: runtime_env['conda'] is not supported",
        "job.py:13: ray.experimental is not supported",
        "job.py:13: the option object_store_memory is not supported",
        "job.py:16: Dataset.to_spark is not supported",
        "job.py:17: ray.serve.deployment(gang_scheduling_config=...) is not supported",
        "job.py:18: 'ray.util' names Ray in a string, which is left as it is",
        "job.py:20: GroupedData.median is not supported",
    ]


def test_a_folder_is_searched_without_its_environments_and_past_a_bad_file(migrate, tmp_path):
    ours = ["a b.py", "deep/c.pyi"]
    others = ["env/lib/x.py", ".git/x.py", "notes.txt"]
    for name in (*ours, *others, "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("import ray\n")
    (tmp_path / "bad.py").write_text("import ray\nprint 'x'\n")
    os.mkfifo(tmp_path / "pipe.py")
    status, _, lines = migrate(".", "a b.py", "--write")
    assert status == 1
    assert lines[0].startswith("bad.py:2: not Python: Missing parentheses")
    assert lines[1:] == [
        "pipe.py: Not a regular file. It was left as it is.",
        "2 of 4 files changed.",
    ]
    assert [
        name for name in (*ours, *others) if "sunglint" in (tmp_path / name).read_text()
    ] == ours


def test_a_link_stays_a_link_and_a_script_stays_executable(migrate, tmp_path):
    script, link = tmp_path / "job", tmp_path / "link.py"
    script.write_text("import ray\n")
    script.chmod(0o751)
    link.symlink_to(script)
    migrate("link.py", "--write")
    assert link.is_symlink()
    assert (script.read_text(), script.stat().st_mode & 0o777) == (
        "import sunglint as ray\n",
        0o751,
    )
    assert sorted(os.listdir(tmp_path)) == ["job", "link.py"]


def test_a_missing_path_changes_nothing(migrate, tmp_path):
    (tmp_path / "job.py").write_text("import ray\n")
    assert migrate("job.py", "jbo.py", "--write") == (
        2,
        b"",
        ["sunglint: There is no file or folder named jbo.py."],
    )
    assert (tmp_path / "job.py").read_text() == "import ray\n"


def test_a_migrated_program_runs_without_ray(rewritten):
    rewritten(b"import ray.util.queue, sys\nprint(ray.util.queue.Empty, 'ray' in sys.modules)")
    output = subprocess.check_output([sys.executable, "job.py"], text=True)
    assert output.split()[-1] == "False"
