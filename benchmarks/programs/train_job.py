"""The training job that train.py and torchrun.py share: two ranks, of which one dies three times.

The ranks leave notes in the working directory, from which `report` works out the figures.
"""

import itertools
import os
import signal
import statistics
import time
from pathlib import Path

import measure
import torch

WORKERS = 2
DEATHS = 3
STEPS_A_LIFE = max(2, measure.scaled(10))
STEPS = (DEATHS + 1) * STEPS_A_LIFE


def run(notes, rank, saved, wrap, after_step):
    """Train from the file `saved`, if any. `wrap` makes the model data-parallel."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    first = 0
    if saved:
        first, weights, momentum = torch.load(saved)
        network.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    model = wrap(network)
    for step in range(first, STEPS):
        if rank == 1 and step > 0 and step % STEPS_A_LIFE == 0:
            die_once(Path(notes, f"death-{step}"))
        x = torch.randn(32, 16, generator=torch.Generator().manual_seed(WORKERS * step + rank))
        loss = (model(x) - x.mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            with Path(notes, "steps").open("a") as file:
                print(time.time(), os.getpid(), loss.item(), file=file)
        after_step((step + 1, network.state_dict(), optimizer.state_dict()), loss.item())


def die_once(note):
    if not note.exists():
        note.write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)


def report(notes):
    lines = Path(notes, "steps").read_text().splitlines()
    steps = [tuple(map(float, line.split())) for line in lines]
    lives = [[at for at, *_ in life] for _, life in itertools.groupby(steps, lambda s: s[1])]
    deaths = sorted(float(note.read_text()) for note in Path(notes).glob("death-*"))
    assert (len(deaths), len(lives)) == (DEATHS, DEATHS + 1)
    gaps = [later - earlier for life in lives for earlier, later in itertools.pairwise(life)]
    measure.report(
        first_step_s=lives[0][0] - float(os.environ[measure.LAUNCHED_AT]),
        recovery_s=statistics.median(
            life[0] - death for death, life in zip(deaths, lives[1:], strict=True)
        ),
        step_ms=1000 * statistics.median(gaps),
        final_loss=steps[-1][2],
    )
