"""The processes that descend from this one: the only ones that the campaign may signal."""

import contextlib
import ctypes
import os

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    """From now on a process whose parent dies is still a descendant, and so cannot hide."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        # The main thread of a dying process is a zombie while the others still hold its files.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def member(pid, born=None):
    """That process, if it is a living descendant. psutil's signals refuse a pid that is reused."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        is_ours = any(parent.pid == os.getpid() for parent in process.parents())
        if is_ours and born in (None, process.create_time()) and is_alive(process):
            return process
    return None


def members():
    return list(filter(is_alive, psutil.Process().children(recursive=True)))


def describe(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return f"{process.pid} ({' '.join(process.cmdline())[-60:].strip()}, {process.status()})"
    return f"{process.pid} (gone)"


def kill_all():
    while left := members():
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
