"""How many workers a run has and where: sizes, reservations, lost nodes and preemption."""
