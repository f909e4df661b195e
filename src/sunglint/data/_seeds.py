"""Seeds as users give them, and what each execution of a dataset draws from one."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from sunglint.data._arguments import optional_number


@dataclass
class RandomSeedConfig:
    """A seed that can change with each execution, so that each epoch has an order of its own.

    With no `seed`, every execution differs; `use_timestamp_as_default` takes one from the clock.
    """

    seed: int | None = None
    reseed_after_execution: bool = True
    use_timestamp_as_default: bool = False

    def __post_init__(self) -> None:
        optional_number(self.seed, "seed", least=0)


@dataclass(eq=False)
class Seed:
    """Belongs to one operator, whose executions it counts."""

    value: int | None
    changes: bool = False
    executions: int = 0

    @classmethod
    def parse(cls, seed: int | RandomSeedConfig | None) -> Seed:
        if not isinstance(seed, RandomSeedConfig):
            return cls(optional_number(seed, "seed", least=0))
        from_clock = seed.seed is None and seed.use_timestamp_as_default
        return cls(time.time_ns() if from_clock else seed.seed, seed.reseed_after_execution)

    def next_salt(self) -> int:
        """64 bits for one execution. All of its tasks, and their retries, must share them."""
        epoch = (self.executions,) if self.changes and self.executions else ()
        self.executions += 1
        sequence = np.random.SeedSequence(self.value, spawn_key=epoch)
        return int(sequence.generate_state(1, np.uint64)[0])
