"""Data, Train and Serve keep their promises together, through kills, freezes and a full disk.

By default each kind of fault comes once. SUNGLINT_TEST_FAULTS sets how many there are, and
SUNGLINT_TEST_SEED which.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.faults import disk

FAULTS = int(os.environ.get("SUNGLINT_TEST_FAULTS", 0))
SEED = int(os.environ.get("SUNGLINT_TEST_SEED", 0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.timeout(600 + 20 * FAULTS)
def test_nothing_is_lost_repeated_stuck_or_left_behind(engine, tmp_path, pytestconfig):
    (small_disk := tmp_path / "disk").mkdir()
    command = disk.mounting(small_disk) if disk.can_mount(small_disk) else []
    command += [sys.executable, "-m", "tests.faults.campaign", engine, tmp_path]
    (log := tmp_path / "faults.log").touch()
    with (tmp_path / "output").open("w") as output:
        campaign = subprocess.Popen(
            [*command, str(FAULTS), str(SEED)],
            cwd=pytestconfig.rootpath,
            stdout=output,
            stderr=output,
        )
    try:
        campaign.wait()
    finally:
        campaign.terminate()  # It then kills what it has started, frozen or not.
        campaign.wait()
        if campaign.returncode:
            print((tmp_path / "output").read_text(errors="replace")[-10_000:])
            print(f"SUNGLINT_TEST_SEED={SEED} SUNGLINT_TEST_FAULTS={FAULTS}\n{log.read_text()}")
    assert campaign.returncode == 0, f"Seed {SEED} failed. Its history is in {tmp_path}."
    print(log.read_text().splitlines()[-1])
    made = re.findall(r" s  \d+\. ([\w ]+):", log.read_text())
    assert len(made) == (FAULTS or len(set(made)))
    disk.require(small_disk)  # Without it, all the other kinds have passed.
