"""A small disk that can be filled. Its mount ends with the campaign's private mount namespace."""

import contextlib
import errno
import os
import shutil
import subprocess

import pytest

ROOMY_BYTES = 2**30
SLACK_BYTES = 2**20


def can_mount(folder):
    if not shutil.which("unshare"):
        return False
    return subprocess.run([*mounting(folder), "true"], capture_output=True).returncode == 0


def require(folder):
    if not can_mount(folder):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("filling a disk needs root on Linux")


def mounting(folder, size=ROOMY_BYTES):
    """The start of a command that runs with a tmpfs on `folder`, which no other process sees."""
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    return ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, folder]


@contextlib.contextmanager
def full(folder):
    """The disk shrinks first, since filling a gigabyte would outlast the fault."""
    assert folder.is_mount(), f"{folder} is on a disk that others use"
    filler = folder / "filler"
    while _resize(folder, shutil.disk_usage(folder).used + SLACK_BYTES).returncode:
        assert shutil.disk_usage(folder).free, "the disk cannot shrink"

    def top_up():
        """Also takes the room that a failed write gives back."""
        try:
            with filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(SLACK_BYTES))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    try:
        top_up()
        yield top_up
    finally:
        filler.unlink(missing_ok=True)
        _resize(folder, ROOMY_BYTES).check_returncode()


def _resize(folder, size):
    return subprocess.run(["mount", "-o", f"remount,size={size}", folder], capture_output=True)
