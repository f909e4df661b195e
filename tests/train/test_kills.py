"""SIGKILLs at seeded random moments leave the weights of real DDP training as they would have been.

The victims are either rank, both, and the process that called `fit()`, which is this file run as a
program. SUNGLINT_TEST_KILLS sets how many kills there are, and SUNGLINT_TEST_SEED which.
"""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
from torch import distributed

import sunglint
from sunglint import train
from sunglint.train.callback import WorkerCallback
from sunglint.train.torch import TorchTrainer, prepare_model

KILLS = int(os.environ.get("SUNGLINT_TEST_KILLS", 10))
SEED = int(os.environ.get("SUNGLINT_TEST_SEED", 0))
VICTIMS = ["rank 0"] * 4 + ["rank 1"] * 4 + ["both", "driver"]
PHASES = ["report"] * 5 + ["step"] * 3 + ["start"] * 2
PATIENCE_S = 120


class Note(NamedTuple):
    """Where a worker is. It keeps this in a file, which outlasts it."""

    rank: int
    pid: int
    phase: str = "start"
    resumed_at: int = -1
    reported: int = 0
    """The last step whose `report()` has returned."""

    @classmethod
    def read(cls, path):
        rank, pid, phase, resumed_at, reported = path.read_text().split()
        return cls(int(rank), int(pid), phase, int(resumed_at), int(reported))


def leave_note(notes, *fields):
    note = Note(train.get_context().get_world_rank(), os.getpid(), *fields)
    name = sunglint.get_runtime_context().get_actor_id()
    draft = notes / f"draft-{name}"
    draft.write_text(" ".join(map(str, note)))
    draft.replace(notes / f"worker-{name}")


class Arrival(WorkerCallback):
    def __init__(self, notes):
        self.notes = notes

    def after_init_train_context(self):
        leave_note(self.notes)


def loop(config):
    """Each rank saves its own random state, so a checkpoint that lacks a file cannot pass."""
    notes, rank = config["notes"], train.get_context().get_world_rank()
    torch.manual_seed(rank)
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.001)
    first = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first, weights, moments, chance = torch.load(Path(folder, f"rank-{rank}.pt"))
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(chance)
    model = prepare_model(network)

    for done in itertools.count(first):
        leave_note(notes, "step", first, done)
        is_over = torch.tensor(int(done == config["steps"] or (notes / "stop").exists()))
        distributed.all_reduce(is_over)
        if is_over:
            break
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        (model(x) - x.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        with tempfile.TemporaryDirectory(dir=notes) as folder:
            state = done + 1, network.state_dict(), optimizer.state_dict(), torch.get_rng_state()
            torch.save(state, Path(folder, f"rank-{rank}.pt"))
            leave_note(notes, "report", first, done)
            train.report({"step": done + 1}, train.Checkpoint.from_directory(folder))
    return done, {name: each.tolist() for name, each in network.state_dict().items()}


def fit(folder, steps=None):
    """Train for so many steps, or until told to stop."""
    notes = folder / "notes"
    notes.mkdir(parents=True, exist_ok=True)
    run_config = train.RunConfig(
        "run",
        folder,
        failure_config=train.FailureConfig(max_failures=-1 if steps is None else 0),
        checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        callbacks=[Arrival(notes)],
    )
    return TorchTrainer(
        loop,
        train_loop_config={"notes": notes, "steps": steps},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=run_config,
    ).fit()


def main(engine, address, folder):
    sunglint.init(engine=engine, address=address)
    disturbed = fit(Path(folder)).return_value
    undisturbed = fit(Path(folder, "undisturbed"), steps=disturbed[0]).return_value
    torch.save((disturbed, undisturbed), Path(folder, "returned.pt"))


class Campaign:
    def __init__(self, folder, command, eventually):
        self.attempts = []
        """For each, the files of its ranks' notes."""
        self.hits = Counter()
        self._folder, self._command, self._eventually = folder, command, eventually
        self._random = random.Random(SEED)
        self.victims, self._phases = self._deal(VICTIMS), self._deal(PHASES)
        self._start_driver()

    def run(self):
        for victim, phase in zip(self.victims, self._phases, strict=True):
            self._kill(victim, phase, self._next_attempt())
        self._await_report(self._next_attempt()[0])
        (self._folder / "notes" / "stop").touch()
        assert self.driver.wait(PATIENCE_S) == 0, self._log()

    def _deal(self, pack):
        """Draw from whole packs, so that even ten kills have every victim and every phase."""
        packs = (self._random.sample(pack, len(pack)) for _ in range(0, KILLS, len(pack)))
        return [card for shuffled in packs for card in shuffled][:KILLS]

    def _start_driver(self):
        with (self._folder / "log").open("a") as log:
            self.driver = subprocess.Popen(self._command, stdout=log, stderr=log)

    def _kill(self, victim, phase, files):
        ranks = {"rank 0": files[:1], "rank 1": files[1:], "both": files, "driver": []}[victim]
        processes = [psutil.Process(Note.read(each).pid) for each in ranks]
        watched = (ranks or files)[0]
        if phase != "start":
            self._await_report(watched)
        time.sleep(self._random.uniform(0, 0.01 if phase == "start" else 0.05))
        if victim == "driver":
            self.driver.kill()
            self.driver.wait()
            self._start_driver()
            return
        if phase != "start":
            self._await(lambda: self._freeze_in(phase, processes[0], watched))
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # The first death may already have ended it.
                process.kill()
        self.hits[Note.read(watched).phase] += 1

    def _freeze_in(self, phase, process, file):
        """Stop the process wherever it is, and let it go on unless that is in `phase`."""
        process.suspend()
        self._await(lambda: process.status() == psutil.STATUS_STOPPED)
        if Note.read(file).phase == phase:
            return True
        process.resume()
        return False

    def _next_attempt(self):
        def newcomers():
            files = set(self._folder.glob("notes/worker-*")).difference(*self.attempts)
            assert len(files) <= 2, f"A restart that no kill caused:\n{self._log()}"
            return len(files) == 2 and sorted(files, key=Note.read)

        self.attempts.append(self._await(newcomers))
        return self.attempts[-1]

    def _await_report(self, file):
        self._await(lambda: 0 <= (note := Note.read(file)).resumed_at < note.reported)

    def _await(self, check):
        def unless_the_run_ended():
            assert self.driver.poll() is None, self._log()
            return check()

        return self._eventually(unless_the_run_ended, PATIENCE_S)

    def _log(self):
        return (self._folder / "log").read_text()[-5000:]


# On Ray each kill costs seconds, so it takes part only when a number of kills is asked for.
ENGINES = ["embedded"]
if "SUNGLINT_TEST_KILLS" in os.environ:
    ENGINES.append(pytest.param("ray", marks=pytest.mark.ray))


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_kills_at_random_moments_end_on_the_weights_of_an_undisturbed_run(
    shared_session, tmp_path, eventually
):
    address = sunglint.init(ignore_reinit_error=True)["address"]
    command = [sys.executable, __file__, shared_session, address, tmp_path]
    campaign = Campaign(tmp_path, command, eventually)
    try:
        campaign.run()
    finally:
        campaign.driver.kill()
        campaign.driver.wait()

    (steps, weights), undisturbed = torch.load(tmp_path / "returned.pt")
    print(f"{KILLS} kills in {steps} steps. Those of workers came in: {dict(campaign.hits)}.")
    assert (steps, weights) == undisturbed

    safe = 0
    for files in campaign.attempts:
        notes = [Note.read(each) for each in files]
        assert all(note.resumed_at >= safe for note in notes if note.phase != "start")
        safe = max(safe, *(note.reported for note in notes))
    assert campaign.hits["report"] > 0

    result = train.Result.from_path(tmp_path / "run")
    assert result.timeline[-1].attempt == KILLS + 1
    blamed = [entry.fault.kind for entry in result.timeline if entry.fault]
    assert blamed == ["abort" if each == "driver" else "system" for each in campaign.victims]
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [steps - 1, steps]
    kept = {Path(checkpoint.path, "rank-0.pt") for checkpoint, _ in result.best_checkpoints}
    assert set((tmp_path / "run").rglob("rank-0.pt")) == kept
    total = sunglint.cluster_resources()["CPU"]
    eventually(lambda: sunglint.available_resources().get("CPU") == total)


if __name__ == "__main__":
    main(*sys.argv[1:])
