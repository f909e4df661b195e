"""Ports for servers that tests start later, while other tests are choosing theirs."""

import socket
import sys

_held = []


def reserve_port():
    """A port that a server may take, and that this process keeps from any `bind` to port 0."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    _held.append(holder)
    # Only Linux lets a server share the port. Old holders go, or descriptors would pile up.
    while len(_held) > (16 if sys.platform == "linux" else 0):
        _held.pop(0).close()
    return port
