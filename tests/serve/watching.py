"""Keeping Serve busy, and looking at its processes, while a test changes or kills things."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

import sunglint
from sunglint.serve._control.launch import CONTROLLER_NAME
from sunglint.serve._control.wards import NAMESPACE


def controller():
    return sunglint.get_actor(CONTROLLER_NAME, NAMESPACE)


def wards():
    """The names of the live replicas and ingresses."""
    named = sunglint.util.list_named_actors(all_namespaces=True)
    names = [each["name"] for each in named if each["namespace"] == NAMESPACE]
    return sorted(name.partition(":")[2] for name in names if name != CONTROLLER_NAME)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def traffic(*calls):
    """Make each call over and over from two threads, and fail if any raises. Gives the replies."""
    done, replies = threading.Event(), []

    def repeat(call):
        replies.append(call())
        while not done.is_set():
            replies.append(call())

    with ThreadPoolExecutor(2 * len(calls)) as pool:
        loads = [pool.submit(repeat, call) for call in calls * 2]
        try:
            yield replies
        finally:
            done.set()
    for load in loads:
        load.result()
