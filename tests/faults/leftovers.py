"""Finds what the work, and then the session, have left behind. Each gives words, or None."""

import gc
import os
from pathlib import Path

import psutil

import sunglint
from sunglint.util import state
from tests.faults import family

DESCRIPTORS_FOR_A_PROCESS = 5
"""The embedded node's, for each worker: its channel, two streams and both ends of a pipe."""


def held_cpus():
    total, free = sunglint.cluster_resources()["CPU"], sunglint.available_resources().get("CPU", 0)
    return total != free and f"only {free} of {total} CPUs are free"


def held_objects():
    """Those in shared memory or on disk."""
    gc.collect()
    held = [each for each in state.list_objects(limit=None) if each.object_size > 100 * 1024]
    return held and f"{len(held)} large objects are held: {held[:5]}"


class Descriptors:
    """Counts those of some processes, now and later."""

    def __init__(self, processes):
        self._before = {process: process.num_fds() for process in processes}
        self._known = set(family.members())

    def leaked(self):
        gc.collect()
        allowed = DESCRIPTORS_FOR_A_PROCESS * len(set(family.members()) - self._known)
        for process, before in self._before.items():
            if family.is_alive(process) and (now := process.num_fds()) > before + allowed:
                files = sorted(map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir()))
                return f"{family.describe(process)} has {now} descriptors, from {before}: {files}"
        return None


def processes():
    left = family.members()
    return left and f"these processes are left: {list(map(family.describe, left))}"


def session_files(name, *folders):
    """Shared memory is files in /dev/shm, and it also lasts while a process has it mapped."""
    left = [str(path) for folder in folders for path in Path(folder).glob(f"*{name}*")]
    left += [each.path for each in psutil.Process().memory_maps() if name in each.path]
    return left and f"these files of the session are left: {left}"
