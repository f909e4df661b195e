"""The ledger makes one true record of each attempt, however the reports arrive."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.engines.ray.ledger import GRACE_S, SHOW_AFTER_S, Ledger, Loss
from sunglint.engines.ray.reports import Ran, Settled, Submitted

SUBMITTED = Submitted("t", "f", 1.0, "parent")
DIED = Loss(5.0, "WORKER_DIED", "killed")


def started(attempt=0, worker="w", task="t"):
    return Ran(task, attempt, "f", worker, None, 2.0 + attempt)


def ended(attempt=0, error=None, task="t"):
    outcome = error, error and "why", error is not None
    return Ran(task, attempt, "f", "w", None, 2.0 + attempt, 2.5 + attempt, *outcome)


def tell(ledger, *reports):
    for report in reports:
        if isinstance(report, Submitted):
            ledger.submitted(report, "caller")
        elif isinstance(report, Ran):
            ledger.ran(report)
        else:
            ledger.settled(report)
    return ledger


def outcomes(events):
    return [(event.attempt_number, event.state, event.error_type) for event in events]


def after_grace(ledger, now=0):
    return outcomes(ledger.events(now) + ledger.events(now + GRACE_S))


RAISED = "TASK_EXECUTION_EXCEPTION"
RETRIED = [started(0), ended(0, RAISED), started(1), ended(1)]


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.permutations([SUBMITTED, *RETRIED, Settled("t", 9.0)]), st.floats(0, 2 * GRACE_S))
def test_each_attempt_ends_once_and_truly_whatever_the_order_within_the_grace(reports, wait):
    ledger = Ledger()
    events = []
    for report in reports:
        events += tell(ledger, report).events(0)
    events += ledger.events(wait) + ledger.events(wait + GRACE_S)
    assert outcomes(events) == [(0, "FAILED", RAISED), (1, "FINISHED", None)]
    assert [(event.started_at, event.ended_at) for event in events] == [(2, 2.5), (3, 3.5)]
    assert {event.parent_task_id for event in events} == {"parent"}
    assert ledger.is_quiet


def test_a_short_call_is_written_once_and_at_once():
    ledger = tell(Ledger(), SUBMITTED, started(), ended(), Settled("t", 3.0))
    assert outcomes(ledger.events(0)) == [(0, "FINISHED", None)]
    assert ledger.events(100, everything=True) == []


def test_a_long_call_is_shown_as_it_goes():
    ledger = tell(Ledger(), SUBMITTED)
    assert ledger.events(0) == []
    assert outcomes(ledger.events(SHOW_AFTER_S)) == [(0, "PENDING_NODE_ASSIGNMENT", None)]
    assert ledger.unplaced() == {"f": 1}
    assert after_grace(tell(ledger, started())) == [(0, "RUNNING", None)]
    assert ledger.unplaced() == {}


def test_a_call_waits_for_its_arguments_and_then_for_a_node():
    ledger = tell(Ledger(), SUBMITTED, Submitted("u", "g", 1.0, awaits=("t",)))
    assert ledger.events(0, everything=True)[1].state == "PENDING_ARGS_AVAIL"
    tell(ledger, ended(), Settled("t", 3.0))
    assert [(event.task_id, event.state) for event in ledger.events(0, everything=True)] == [
        ("t", "FINISHED"),
        ("u", "PENDING_NODE_ASSIGNMENT"),
    ]


def test_a_success_whose_worker_was_killed_before_reporting_is_a_success():
    ledger = tell(Ledger(), SUBMITTED, started())
    ledger.worker_lost("w", DIED)
    assert ledger.events(0) == []
    assert after_grace(tell(ledger, Settled("t", 4.0))) == [(0, "FINISHED", None)]
    assert after_grace(tell(ledger, ended())) == []


def test_attempts_that_died_unheard_are_counted():
    ledger = tell(Ledger(), SUBMITTED, Settled("t", 4.0, "WORKER_DIED", "died", attempts=3))
    assert after_grace(ledger) == [(attempt, "FAILED", "WORKER_DIED") for attempt in range(3)]


def test_an_attempt_on_a_lost_node_says_so_while_the_retry_runs():
    ledger = tell(Ledger(), SUBMITTED, started(0), started(1, "other"))
    ledger.worker_lost("w", Loss(5.0, "NODE_DIED", "lost"))
    assert after_grace(ledger) == [(0, "FAILED", "NODE_DIED"), (1, "RUNNING", None)]


def test_a_result_that_could_not_be_sent_is_a_failure():
    ledger = tell(Ledger(), SUBMITTED, ended(), Settled("t", 4.0, RAISED, "cannot pickle"))
    [event] = ledger.events(0)
    assert (event.state, event.error_message) == ("FAILED", "cannot pickle")


def test_the_calls_of_a_dead_caller_are_closed():
    ledger = tell(Ledger(), SUBMITTED)
    ledger.worker_lost("caller", DIED)
    assert after_grace(ledger) == [(0, "FAILED", "OWNER_DIED")]


def test_a_constructor_that_never_ran_ends_with_its_actor():
    ledger = tell(Ledger(), Submitted("a", "f", 1.0, None, "a"))
    ledger.actor_died("a", Loss(2.0, "ACTOR_DIED", "killed"))
    assert after_grace(ledger) == [(0, "FAILED", "ACTOR_DIED")]


def test_calls_behind_an_error_too_large_for_their_caller_to_see_have_failed():
    ledger = Ledger()
    awaits = {"first": (), "second": ("first",), "third": ("second",), "unrelated": ()}
    for task_id, awaited in awaits.items():
        ledger.submitted(Submitted(task_id, "definition", 0, awaits=awaited), "driver")
        ledger.settled(Settled(task_id, 2))
    ledger.ran(Ran("first", 0, "definition", "worker", None, 1, 2, RAISED, "A long story"))
    errors = {event.task_id: event.error_type for event in ledger.events(3, everything=True)}
    assert errors == {"first": RAISED, "second": RAISED, "third": RAISED, "unrelated": None}
