"""Which of a router's replicas suits a call. Pure, and as quick with hundreds as with ten.

Where a choice must be the same in every process, it is made by hashing the replicas' ids.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable

from sunglint.serve._routing.link import Link

_COMPARED = 8
_RING_POINTS = 32


class Pool:
    def __init__(self) -> None:
        self.open: OrderedDict[Link, None] = OrderedDict()
        """Those with room, the longest unused first."""
        self._links: set[Link] = set()
        self._holders: dict[str, set[Link]] = {}
        self._pioneers: dict[str, tuple[Link, int]] = {}
        """For a model that nobody has announced, the call that is about to have it loaded."""
        self._homes: frozenset[str] = frozenset()
        self._ring: list[tuple[bytes, str]] = []

    def add(self, link: Link) -> None:
        if link not in self._links:
            self._links.add(link)
            for model_id in link.models:
                self._holders.setdefault(model_id, set()).add(link)
        self.update(link)

    def discard(self, link: Link) -> None:
        if link in self._links:
            self._links.remove(link)
            self.open.pop(link, None)
            for model_id in link.models:
                self._holders[model_id].remove(link)
                if not self._holders[model_id]:
                    del self._holders[model_id]

    def __contains__(self, link: Link) -> bool:
        return link in self._links

    def update(self, link: Link) -> None:
        """The link's room may have changed."""
        if link.has_room and link in self._links:
            self.open[link] = None
        else:
            self.open.pop(link, None)

    def least_busy(self) -> Link | None:
        best = None
        for link in itertools.islice(self.open, _COMPARED):
            if best is None or len(link.calls) < len(best.calls):
                best = link
                if not link.calls:
                    break
        if best is not None:
            self.open.move_to_end(best)
        return best

    def holders(self, model_id: str) -> set[Link]:
        """The replicas that hold the model, are loading it, or have been sent a call for it."""
        holders = self._holders.get(model_id, set())
        pioneer = self._pioneers.get(model_id)
        return holders | {pioneer[0]} if pioneer and self._is_under_way(*pioneer) else holders

    def least_busy_of(self, links: Iterable[Link]) -> Link | None:
        with_room = (link for link in links if link in self.open)
        return min(with_room, key=lambda link: len(link.calls), default=None)

    def new_holder(self, model_id: str, call_id: int) -> Link | None:
        """Of those with room, the replica that has the fewest models. The call must go to it."""
        pioneers = {key: each for key, each in self._pioneers.items() if self._is_under_way(*each)}
        coming = Counter(link for key, (link, _) in pioneers.items() if key not in link.models)

        def rank(link: Link) -> tuple[int, bytes]:
            return len(link.models) + coming[link], _hash(f"{link.route.replica_id} {model_id}")

        link = min(self.open, key=rank, default=None)
        self._pioneers = pioneers if link is None else pioneers | {model_id: (link, call_id)}
        return link

    def set_homes(self, replica_ids: Iterable[str]) -> None:
        if (homes := frozenset(replica_ids)) != self._homes:
            self._homes, self._ring = homes, []

    def home(self, session_id: str) -> str | None:
        """The id of a session's replica. Few sessions move when a replica comes or goes."""
        if not self._homes:
            return None
        if not self._ring:
            points = itertools.product(self._homes, range(_RING_POINTS))
            self._ring = sorted((_hash(f"{home} {point}"), home) for home, point in points)
        return self._ring[bisect.bisect(self._ring, (_hash(session_id), "")) - 1][1]

    def _is_under_way(self, link: Link, call_id: int) -> bool:
        return call_id in link.calls and link in self._links


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
