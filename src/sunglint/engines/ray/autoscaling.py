"""Sends Ray's autoscaler the requests of all requesters together, as each replaces the last."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from sunglint.core.engine import NodeRequest
from sunglint.engines.ray import internals

_PREFIX = "node-requests/"


class Requests:
    """They are kept in the cluster's table, since requesters live in different processes."""

    def __init__(self) -> None:
        self._sent: dict[str, list[NodeRequest]] = {}

    def replace(self, requester: str, requests: Sequence[NodeRequest]) -> None:
        key, requests = _PREFIX + requester, list(requests)
        if self._sent.get(requester) == requests:
            return
        if requests:
            internals.remember(key, msgspec.msgpack.encode(requests))
            _send_all()
        elif internals.recall(key) is not None:  # Or it would erase a request of the user's own.
            internals.forget(key)
            _send_all()
        self._sent[requester] = requests


def _send_all() -> None:
    # Another requester may write meanwhile. Whoever sends last sees that, and sends again.
    sent = None
    while (stored := internals.recall_all(_PREFIX)) != sent:
        lists = (msgspec.msgpack.decode(each, type=list[NodeRequest]) for each in stored)
        internals.request_nodes([request for requests in lists for request in requests])
        sent = stored
