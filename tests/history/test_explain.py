import re

import pytest

from sunglint.history.events import ActorState, PendingReason, WorkerState
from sunglint.history.explain import explain
from sunglint.history.reader import HistoryError


def words(history, identifier):
    return re.sub(r"\d{4}-[\d-]+ [\d:]+\.\d+", "T", explain(history, identifier)).splitlines()


def test_a_pending_task_says_why_and_what_it_asks_for(store, make):
    history = store(
        [
            make.definition(required_resources={"GPU": 1}, label_selector={"zone": "a"}),
            PendingReason(1, 1.0, "All GPUs are in use."),
            make.attempt(1, "PENDING_NODE_ASSIGNMENT"),
        ]
    )
    assert words(history, "1") == [
        "Task work (0000000000000001) is waiting for a place to run, since T.",
        "  All GPUs are in use.",
        "  It asks for 1 GPU on a node with {'zone': 'a'}.",
    ]


def test_a_call_that_waits_for_its_actor_tells_the_actor_s_story(store, make):
    history = store(
        [
            make.definition(1, "A.f", "ACTOR_TASK"),
            PendingReason(2, 1.0, "All GPUs are in use."),
            ActorState(5, 1.0, "RESTARTING", "A", 1, 2, None, "space", False, 1, None, None),
            make.attempt(1, "PENDING_NODE_ASSIGNMENT", actor_id=5),
        ]
    )
    assert words(history, "1")[1:] == [
        "  Actor A (0000000000000005) is restarting, after 1 restart.",
        "    All GPUs are in use.",
    ]


def test_a_call_that_is_queued_names_the_one_that_occupies_its_actor(store, make):
    history = store(
        [
            make.definition(1, "A.f", "ACTOR_TASK"),
            make.attempt(1, actor_id=5),
            make.attempt(2, "RUNNING", actor_id=5),
            make.attempt(3, "RUNNING", actor_id=6),
            make.attempt(4, "PENDING_NODE_ASSIGNMENT", actor_id=5),
        ]
    )
    assert words(history, "4")[1:] == ["  The actor is running A.f (0000000000000002)."]


def test_a_retried_task_tells_of_each_attempt(store, make):
    history = store(
        [
            make.definition(),
            WorkerState(7, 2.0, False, 1.0, 3, 1, 70, "Killed by SIGKILL."),
            make.attempt(1, "FAILED", error_type="WORKER_DIED"),
            make.attempt(1, attempt_number=1, worker_id=None, took=2),
        ]
    )
    assert words(history, "1") == [
        "Task work (0000000000000001) failed at T after 500 ms: its worker process died "
        "(WORKER_DIED).",
        "  Worker: 0000000000000007, pid 70, on node 0000000000000003.",
        "  The worker's end: Killed by SIGKILL.",
        "Task work (0000000000000001), retry 1, finished at T after 2.0 s.",
    ]


def test_an_unknown_id_mentions_dropped_rows(store, make):
    history = store([make.attempt(task, at=1.0 + task) for task in range(5)], max_attempts=2)
    with pytest.raises(HistoryError, match="among the 3 attempts whose rows were dropped"):
        explain(history, "0")
