"""What the programs share: sizes, clocks, memory, and handing in the figures."""

import json
import os
import shutil
import threading
import time
from contextlib import suppress

CPUS = 2
"""Every contender gets this many, so that figures from different machines can be compared."""

# The environment variables that the runner sets.
SCALE = "BENCHMARK_SCALE"
FIGURES_FILE = "BENCHMARK_FIGURES_FILE"
LAUNCHED_AT = "BENCHMARK_LAUNCHED_AT"
DOWNLOADS = "BENCHMARK_DOWNLOADS"

_SHM_OF_OTHERS = shutil.disk_usage("/dev/shm").used if os.path.isdir("/dev/shm") else 0


def scale():
    return float(os.environ.get(SCALE, 1))


def scaled(count):
    return max(1, round(count * scale()))


def downloaded(model):
    """The folder into which the runner fetched a model, before it left the network."""
    return json.loads(os.environ[DOWNLOADS])[model]


def since_launch_s():
    """The seconds since the runner launched Python for this program."""
    return time.time() - float(os.environ[LAUNCHED_AT])


def timed(work, *arguments):
    """The seconds that the call took, and its result."""
    began = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - began, result


def seconds(work, *arguments):
    return timed(work, *arguments)[0]


def new_folder(path):
    shutil.rmtree(path, ignore_errors=True)
    os.mkdir(path)


def per_second(work, count):
    """The rate of `work(count)`, after a tenth as much to warm up."""
    work(scaled(count / 10))
    return scaled(count) / seconds(work, scaled(count))


def processes():
    """This process and all that it started, with those that have left it to become daemons."""
    import psutil  # Late, to keep it out of the start-up figures.

    me = psutil.Process()
    found = {me, *me.children(recursive=True)}
    if mark := os.environ.get(FIGURES_FILE):
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.create_time() >= me.create_time() and mark in other.environ().values():
                    found.update([other, *other.children(recursive=True)])
    return found


def memory_bytes():
    """The memory of `processes()`, shared pages counted once. macOS tells only private ones."""
    import psutil

    total = 0
    for process in processes():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


class PeakMemory:
    """The most that `processes()` held within a `with`, looked at 20 times a second. Linux only.

    It counts the pages of mapped files, and all that is added to /dev/shm, mapped or not.
    """

    def __enter__(self):
        self.bytes, self._ended = 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._watcher.join()

    def _watch(self):
        import psutil

        while True:
            held = shutil.disk_usage("/dev/shm").used - _SHM_OF_OTHERS
            me = psutil.Process()
            for process in (me, *me.children(recursive=True)):
                with suppress(OSError, KeyError), open(f"/proc/{process.pid}/smaps_rollup") as file:
                    kib = dict(line.split()[:2] for line in file)
                    held += 1024 * (int(kib["Pss:"]) - int(kib["Pss_Shmem:"]))
            self.bytes = max(self.bytes, held)
            if self._ended.wait(0.05):
                return


def cpu_seconds(family):
    """The CPU time so far of each process in `family` that is still there."""
    import psutil

    used = {}
    for process in family:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[process] = times.user + times.system
    return used


def report(**figures):
    with open(os.environ.get(FIGURES_FILE, "/dev/stdout"), "a") as file:
        print(json.dumps(figures), file=file)
