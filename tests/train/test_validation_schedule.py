"""The decisions about validations, with a fake clock and made-up nodes."""

import random

import pytest

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.train import Checkpoint, CheckpointConfig
from sunglint.train import ReportedCheckpointStatus as Status
from sunglint.train._storage import index
from sunglint.train._storage.catalog import observe_checkpoints
from sunglint.train._storage.index import Entry, ValidationRequest
from sunglint.train._storage.layout import Storage
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.room import Holdings, Need, Room, common_bounds, find_room
from sunglint.train._validation.schedule import GiveUp, Obstacle, Schedule, Start, Waiter, Warn

RANK = Waiter("Rank 0", holds_workers=True)
FIRST, SECOND = (Entry(n, f"c{n}", {}, validation=ValidationRequest()) for n in (1, 2))
BOTH = {1: FIRST, 2: SECOND}


def steps(schedule, now, pending=BOTH, waiter=None, obstacle=None, nested=None):
    taken = []
    while step := schedule.next(
        pending, waiter, lambda deep: obstacle or (nested if deep else None), now
    ):
        taken.append(step)
        if isinstance(step, GiveUp):
            schedule.ended()
            pending = {n: each for n, each in pending.items() if each != step.entry}
    return taken


def test_each_gets_its_whole_timeout_from_its_own_start():
    schedule = Schedule(10, 600)
    assert steps(schedule, 0) == [Start(FIRST, 10)]
    assert (steps(schedule, 9), schedule.due_at) == ([], 10)
    late = GiveUp(FIRST, Status.VALIDATION_TIMEOUT, "It did not finish within timeout_s=10.")
    assert steps(schedule, 10) == [late, Start(SECOND, 10)]
    assert (steps(schedule, 19), schedule.due_at) == ([], 20)


def test_a_wait_is_spoken_of_at_growing_intervals():
    schedule = Schedule(None, 600)
    steps(schedule, 0, waiter=RANK)
    for now in (5, 10, 20):
        assert schedule.due_at == now
        text = f"Rank 0 has waited {now} s for the validation of c1, and for 1 more after it."
        assert steps(schedule, now, waiter=RANK) == [Warn(text)]
    assert steps(schedule, 21) == steps(schedule, 40) == []


def test_a_whole_queue_waits_once_for_a_node():
    schedule, nowhere = Schedule(None, 600), Obstacle("No node.", ends_with_training=False)
    warning = Warn("The validation of c1 is waiting. No node.")
    assert steps(schedule, 0, obstacle=nowhere) == [Start(FIRST, None), warning]
    assert steps(schedule, 600, obstacle=nowhere) == [
        GiveUp(FIRST, Status.VALIDATION_FAILED, "No node."),
        Start(SECOND, None),
        GiveUp(SECOND, Status.VALIDATION_FAILED, "No node."),
    ]


def test_starved_nested_work_is_spoken_of_though_nobody_waits():
    schedule, held = Schedule(None, 0), Obstacle("Held.", ends_with_training=True)
    steps(schedule, 0, nested=held)
    while not (said := steps(schedule, now := schedule.due_at, nested=held)):
        assert now < 60
    assert (now, said) == (80, [Warn("The validation of c1 is waiting. Held.")])


@pytest.mark.parametrize(("patience_s", "first_at"), [(0, 5), (600, 605)])
def test_a_queue_with_starved_nested_work_costs_5_s_for_each(patience_s, first_at):
    schedule, held = Schedule(None, patience_s), Obstacle("Held.", ends_with_training=True)
    pending = {n: Entry(n, f"c{n}", {}, validation=ValidationRequest()) for n in range(6)}
    now, ends = 0, []
    while pending:
        for step in steps(schedule, now, pending, RANK, nested=held):
            if isinstance(step, GiveUp):
                ends.append(now)
                del pending[step.entry.number]
        now = schedule.due_at
    assert ends == [first_at + 5 * n for n in range(6)]


def test_what_the_workers_hold_is_waited_for_unless_they_wait_in_turn():
    schedule, held = Schedule(None, 0), Obstacle("Held.", ends_with_training=True)
    steps(schedule, 0, {1: FIRST}, obstacle=held)
    assert steps(schedule, 1e6, {1: FIRST}, RANK._replace(holds_workers=False), held) == []
    reason = "Held. Rank 0 was waiting for it, so they never would."
    assert steps(schedule, 1e6, {1: FIRST}, RANK, held) == [
        GiveUp(FIRST, Status.VALIDATION_FAILED, reason)
    ]


@pytest.mark.parametrize(
    ("resources", "zone", "room"),
    [
        ({"CPU": 1}, "a", Room.ON_LOAN),
        ({"CPU": 1}, "b", Room.SPARE),
        ({"CPU": 1}, "in(a,b)", Room.ON_LOAN),
        ({"CPU": 1, "GPU": 1}, "a", Room.HELD),
        ({"CPU": 3}, "a", Room.NONE),
        ({}, "c", Room.NONE),
    ],
)
def test_only_cpus_are_borrowed_and_only_from_the_runs_own_workers(resources, zone, room):
    total = {"CPU": 2, "GPU": 2}
    # The workers don't show as using theirs yet, and a neighbour is using the others.
    nodes = [
        NodeInfo("a", True, "", "", total, total, {"zone": "a"}),
        NodeInfo("b", True, "", "", total, {}, {"zone": "b"}),
    ]
    need = Need(tuple(resources.items()), (Selector.parse({"zone": zone}),))
    assert find_room(need, nodes, Holdings({"CPU": 1, "GPU": 1}, ["a", "a"])) is room


def test_fallbacks_widen_the_bounds_of_what_a_validation_starts():
    selectors = [{"zone": "a", "disk": "ssd", "os": "!in(x,y)"}, {"zone": "b", "os": "!x"}]
    bounds = common_bounds(list(map(Selector.parse, selectors)))
    assert bounds.to_dict() == {"os": "!x", "zone": "in(a,b)"}


@pytest.mark.parametrize("seed", range(3))
def test_the_best_validated_are_kept_however_reports_and_results_interleave(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setattr(index, "PAGE_ENTRIES", 2)
    rng, storage = random.Random(seed), Storage(tmp_path, "run")
    scores = rng.sample(range(100), 12)
    (source := tmp_path / "source").mkdir()
    (source / "state").touch()
    folder, reported = RunFolder(storage, CheckpointConfig(3, "score")), 0
    while reported < len(scores) or folder.pending_validation:
        if reported < len(scores) and (rng.random() < 0.7 or not folder.pending_validation):
            upload = folder.new_upload(f"c{reported}")
            storage.upload(Checkpoint(source), upload)
            folder.commit(upload, {"score": rng.randrange(200)}, ValidationRequest())
            reported += 1
        else:
            entry = next(iter(folder.pending_validation.values()))
            assert (tmp_path / "run" / entry.name / "state").exists()
            found = {"score": scores[entry.number - 1]}
            folder.conclude_validation(entry.number, "VALIDATED", found, None)
        if rng.random() < 0.2:
            folder.close()
            folder = RunFolder(storage, CheckpointConfig(3, "score"))
    folder.close()
    stored = [entry.metrics["score"] for entry, _ in observe_checkpoints(storage.folder)]
    assert stored == sorted({*sorted(scores)[-3:], scores[-1]})
    assert len(list((tmp_path / "run").glob("c*"))) == len(stored)
