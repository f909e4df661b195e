"""The controller's decisions, with no processes and no clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.exceptions import ActorDiedError
from sunglint.train import ControllerError, FailureConfig, ScalingConfig, WorkerGroupError
from sunglint.train._policies import FailurePolicy, FixedScalingPolicy, GroupShape
from sunglint.train._state_machine import (
    TRANSITIONS,
    Announce,
    Done,
    Failed,
    Interrupted,
    Pause,
    RunStateMachine,
    StartWorkers,
    State,
    StopWorkers,
    is_terminal,
)

DONE = Done()


def raised(progressed=True):
    return Failed(WorkerGroupError("Rank 0 raised\ndetail", {0: ValueError()}), progressed)


def died():
    return Failed(WorkerGroupError("Rank 0 died", {0: ActorDiedError()}))


def play(events, **failure_config):
    machine = RunStateMachine(
        FixedScalingPolicy(ScalingConfig(num_workers=2)),
        FailurePolicy(FailureConfig(**failure_config)),
    )
    commands = machine.start(0)
    for now, event in enumerate(events, 1):
        if is_terminal(machine.state):
            break
        commands += machine.handle(event, now)
    return machine, commands


def of_type(kind, commands):
    return [command for command in commands if isinstance(command, kind)]


def test_a_failure_within_the_budget_begins_a_new_attempt():
    machine, commands = play([DONE, DONE, raised(), DONE, DONE, DONE, DONE], max_failures=1)
    assert of_type(Announce, commands) == [
        Announce(State.INITIALIZING, 1, 0, None),
        Announce(State.SCHEDULING, 1, 1, None),
        Announce(State.RUNNING, 1, 2, None),
        Announce(State.RESTARTING, 1, 3, "Rank 0 raised"),
        Announce(State.SCHEDULING, 2, 4, None),
        Announce(State.RUNNING, 2, 5, None),
        Announce(State.SHUTTING_DOWN, 2, 6, None),
        Announce(State.FINISHED, 2, 7, None),
    ]
    shape = GroupShape({"CPU": 1}, [{}, {}], "PACK")
    assert of_type(StartWorkers, commands) == [StartWorkers(shape)] * 2
    assert machine.error is None


def test_the_failure_that_exceeds_the_budget_is_raised_unwrapped():
    last = raised()
    machine, _ = play([DONE, DONE, raised(), DONE, DONE, last, DONE], max_failures=1)
    assert (machine.state, machine.error) == (State.ERRORED, last.error)


def test_an_error_outside_the_workers_is_never_retried():
    cause = OSError("disk")
    machine, _ = play([DONE, DONE, Failed(cause), DONE], max_failures=-1)
    assert machine.state is State.ERRORED
    assert type(machine.error) is ControllerError
    assert machine.error.controller_failure is cause


@pytest.mark.parametrize("max_failures", [0, 1])
def test_a_training_error_outranks_an_error_in_cleaning_up(max_failures):
    first, second = raised(), Failed(OSError())
    machine, _ = play([DONE, DONE, first, second, DONE], max_failures=max_failures)
    assert machine.state is State.ERRORED
    assert (machine.error, machine.later_errors) == (first.error, [second.error])


def test_a_shutdown_error_after_success_ends_the_run_errored():
    machine, _ = play([DONE, DONE, DONE, Failed(OSError())], max_failures=-1)
    assert machine.state is State.ERRORED


def test_a_death_while_starting_has_its_own_budget():
    assert play([DONE, died()])[0].state is State.RESCHEDULING
    assert play([DONE, died()], controller_failure_limit=0)[0].state is State.SHUTTING_DOWN


def test_set_up_code_that_raises_is_not_retried():
    assert play([DONE, raised()], max_failures=-1)[0].state is State.SHUTTING_DOWN


def test_workers_that_never_start_end_the_run():
    machine, _ = play([DONE] + [died(), DONE] * 50)
    assert (machine.state, machine.attempt) == (State.ERRORED, 5)


def test_a_crash_loop_backs_off_until_it_makes_progress():
    progress = [False] * 10 + [True, False]
    events = [event for each in progress for event in (DONE, DONE, raised(each))]
    _, commands = play(events, max_failures=-1)
    delays = [pause.seconds for pause in of_type(Pause, commands)]
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0, 0]


def test_every_state_is_in_the_table_and_can_be_reached():
    assert set(TRANSITIONS) == set(State)
    targets = {target for row in TRANSITIONS.values() for target in row.values()}
    assert targets == set(State) - {State.INITIALIZING}


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(
        st.sampled_from(
            [DONE] * 6 + [raised(), died(), Failed(OSError()), Interrupted(KeyboardInterrupt())]
        ),
        max_size=30,
    ),
    st.integers(0, 3),
)
def test_any_events_end_in_a_terminal_state_with_no_workers_left(events, max_failures):
    machine, commands = play(events + [DONE] * 5, max_failures=max_failures)
    assert is_terminal(machine.state)
    has_workers = False
    for command in commands:
        if isinstance(command, StartWorkers):
            assert not has_workers
        if isinstance(command, StartWorkers | StopWorkers):
            has_workers = isinstance(command, StartWorkers)
    assert not has_workers
    states = [each.state for each in of_type(Announce, commands)]
    assert states.count(State.RESTARTING) <= max_failures
    assert states.count(State.SHUTTING_DOWN) <= 1
    assert (machine.state is State.ABORTED) == (machine.interruption is not None)
    if machine.state is not State.ABORTED:
        assert (machine.state is State.ERRORED) == (machine.error is not None)
