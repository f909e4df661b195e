"""What Serve's controller writes down outlasts a kill and a full disk."""

import subprocess
import sys

import pytest

from sunglint.serve._control.twin_files import TwinFiles
from tests.faults import disk

ON_A_FULL_DISK = """
import contextlib, sys
from sunglint.serve._control.checkpoint import Checkpoint, Saved

folder = f"{sys.argv[1]}/serve"
checkpoint = Checkpoint(folder)
checkpoint.save(Saved(None, b"", revision=1))
with contextlib.suppress(OSError), open(f"{sys.argv[1]}/filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(2**20))
for revision, size in enumerate([10**5, 10**5, 10**6, 10], start=2):
    checkpoint.save(Saved(None, bytes(size), revision))
    print(getattr(Checkpoint(folder).load(), "revision", None))
"""


def test_the_state_is_saved_on_a_full_disk_and_forgotten_if_it_outgrows_its_room(tmp_path):
    disk.require(tmp_path)
    command = [*disk.mounting(tmp_path, 2**21), sys.executable, "-c", ON_A_FULL_DISK, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "3", "None", "5"], done.stderr
    assert "would not survive a restart" in done.stderr


@pytest.mark.parametrize("writes", [0, 1, 2, 3])
def test_a_write_that_is_cut_short_leaves_the_value_before_it(tmp_path, writes):
    def restarted():
        files = TwinFiles(str(tmp_path / "state"))
        return files, files.read()

    files, value = restarted()
    for number in range(writes):
        files.write(value := b"value %d" % number)
    unfinished = tmp_path / f"state.{(writes + 1) % 2}"
    unfinished.write_bytes(bytes(16) + b"half of a val" if writes else b"")
    files, found = restarted()
    assert found == value
    files.write(b"next")
    assert restarted()[1] == b"next"
