"""The first code of every process that the embedded engine starts.

One interpreter start serves a whole session:

    node (the scheduler) -+- history writer
                          +- fork server -+- workers
                                          +- templates (fork servers with modules loaded) - workers

The node forks its two children while it is still clean and has one thread. The driver is never
forked. When the node goes, however it goes, each fork server kills its workers.
"""

from __future__ import annotations

import gc
import importlib
import os
import signal
import socket
import sys

from sunglint.engines.embedded import fork_server, startup


def main(encoded: bytes) -> None:
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    # A parent that ignores or blocks these would pass that on.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # The collector is off while a process starts, for speed. Unless objects are frozen, it would
    # later write to all of them, and so unshare a fork's memory.
    gc.freeze()

    # A forked child comes back here, with a clean stack, to become what it was forked for.
    step: tuple[startup.Start, list[int]] | None = startup.decode(encoded)
    while step is not None:
        start, descriptors = step
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        channel = socket.socket(fileno=descriptors[0])
        if isinstance(start, startup.NodeStart):
            from sunglint.engines.embedded.node import boot

            step = boot.run(start, channel)
        elif isinstance(start, startup.ServerStart):
            # Here rather than at the top: the node loads the scheduler meanwhile, on another core.
            importlib.import_module("sunglint.engines.embedded.worker.process")
            gc.freeze()
            step = fork_server.run(start, channel)
        elif isinstance(start, startup.WorkerStart):
            from sunglint.engines.embedded.worker import process as worker_process

            gc.enable()
            worker_process.run(start, channel, descriptors[1:])
            sys.exit(0)
        else:
            os.nice(5)  # Before its imports, which would otherwise slow the first task.
            from sunglint.history import writer

            gc.enable()
            writer.run(channel, start.session_name, "embedded")
            step = None
    os._exit(0)
