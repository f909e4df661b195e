"""Which of a run's checkpoints are the best, and which are kept."""

from __future__ import annotations

from collections.abc import Iterable

from sunglint.train._storage.index import Entry, Ranking
from sunglint.train._storage.metric_values import merit


def worst_first(entries: Iterable[Entry], ranking: Ranking | None) -> list[Entry]:
    """Without a score, and among equals, the later checkpoint is the better."""
    ranked = sorted(entries, key=lambda entry: entry.number)
    if ranking is not None:
        ranked.sort(key=lambda entry: merit(entry.metrics, ranking.metric, ranking.order))
    return ranked


def surplus(entries: Iterable[Entry], ranking: Ranking | None, keep: int | None) -> list[Entry]:
    """The checkpoints that are neither among the `keep` best, nor the latest, nor unvalidated."""
    if keep is None:
        return []
    ranked = worst_first(entries, ranking)
    latest = max((entry.number for entry in ranked), default=0)
    if ranking is not None:  # A score that is yet to be validated displaces no other.
        ranked = [entry for entry in ranked if entry.validation is None]
    return [e for e in ranked[:-keep] if e.number != latest and e.validation is None]
