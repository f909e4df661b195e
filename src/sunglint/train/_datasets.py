"""One worker's iterators over the trainer's datasets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sunglint.core.spelling import suggestion

if TYPE_CHECKING:
    from sunglint.data import DataIterator


@dataclass
class WorkerDatasets:
    shards: dict[str, DataIterator] = field(default_factory=dict)
    wholes: dict[str, DataIterator] = field(default_factory=dict)

    def get(
        self, name: str | None, state_dict: Mapping[str, Any] | None, split: bool
    ) -> DataIterator:
        if not isinstance(split, bool):
            raise TypeError(f"split must be True or False, not {split!r}.")
        iterators = self.shards if split else self.wholes
        if name is None and len(iterators) == 1:
            (name,) = iterators
        if not iterators:
            raise KeyError(f"The trainer has no dataset named {name!r}. Give it datasets={{...}}.")
        if name is None or name not in iterators:
            hint = suggestion(name, list(iterators)) if isinstance(name, str) else ""
            raise KeyError(
                f"The trainer has no dataset named {name!r}. "
                f"Its datasets are {list(iterators)}. {hint}".rstrip()
            )
        if state_dict is not None:
            if iterators[name]._reading is not None:
                raise RuntimeError(
                    f"The dataset {name!r} has already been read, and state_dict would take it "
                    "back. Pass state_dict once, before the first epoch."
                )
            iterators[name].load_state_dict(state_dict)
        return iterators[name]
