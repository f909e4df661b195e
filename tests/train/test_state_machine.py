"""The controller's decisions, with no processes and no clock."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.exceptions import ActorDiedError
from sunglint.train import (
    ControllerError,
    FailureConfig,
    Fault,
    FaultKind,
    PreemptionError,
    PreemptionInfo,
    WorkerGroupError,
)
from sunglint.train._controller.failure_policy import FailurePolicy, Verdict
from sunglint.train._controller.state_machine import (
    COMMANDS,
    TRANSITIONS,
    Command,
    Done,
    Failed,
    Interrupted,
    RunStateMachine,
)
from sunglint.train._faults import blame
from sunglint.train.callback import FailureDecision, ResizeDecision, State

SIZE = ResizeDecision(2, {"CPU": 1})
NOTICE = PreemptionInfo(None, {"node": [1]})
CTRL_C = Interrupted(KeyboardInterrupt(), "SIGINT")
START, SUPERVISE, STOP = Command.START_WORKERS, Command.SUPERVISE, Command.STOP_WORKERS


def raised(progressed=True):
    return Failed(WorkerGroupError("Rank 0 raised\ndetail", {0: ValueError()}), progressed)


def died():
    return Failed(WorkerGroupError("Rank 0 died", {0: ActorDiedError()}))


def preempted():
    return Failed(PreemptionError(NOTICE), progressed=True)


def broke():
    return Failed(KeyError("bug"))


class Run:
    """Answers a command with the next event scripted for it, or for it in a state, else Done."""

    def __init__(self, script=None, policy=None, answer=None, **failure_config):
        script = {key: iter(events) for key, events in (script or {}).items()}
        policy = policy or FailurePolicy(FailureConfig(**failure_config))
        self.machine = machine = RunStateMachine(policy, 1, 0)
        self.entries, self.steps, self.delays = [], [], []
        for now in itertools.count(1):
            assert now < 5000, "The run does not end."
            if (command := machine.command) is None:
                break
            if not self.entries or self.entries[-1] is not machine.current:
                self.entries.append(machine.current)
            self.steps.append((machine.state, command))
            if command is Command.BACK_OFF:
                self.delays.append(machine.verdict.delay_s)
            events = script.get(self.steps[-1]) or script.get(command) or iter(())
            event = answer(command) if answer else next(events, None)
            machine.handle(event or Done(SIZE if command is Command.CHOOSE_SIZE else None), now)
        self.states = " ".join(entry.state.name for entry in self.entries)
        self.commands = [command for _, command in self.steps]
        self.error = machine.error


def test_a_failure_within_the_budget_begins_a_new_attempt():
    failure = raised()
    run = Run({SUPERVISE: [failure]}, max_failures=1)
    assert [(each.state.name, each.attempt, each.reason) for each in run.entries] == [
        ("INITIALIZING", 1, None),
        ("SCHEDULING", 1, None),
        ("RUNNING", 1, None),
        ("RESTARTING", 1, "Rank 0 raised"),
        ("SCHEDULING", 2, None),
        ("RUNNING", 2, None),
        ("SHUTTING_DOWN", 2, None),
        ("FINISHED", 2, None),
    ]
    assert run.entries[3].training_failed_error is failure.error
    assert run.entries[3].fault == Fault(FaultKind.TRAINING_CODE, "ValueError", (0,))
    assert (run.entries[4].scaling_decision, run.error) == (SIZE, None)


def test_a_worker_group_error_is_never_wrapped():
    last = raised()
    run = Run({SUPERVISE: [raised(), last]}, max_failures=1)
    assert (run.machine.state, run.error) == (State.ERRORED, last.error)
    assert run.entries[-2].next_state.training_failed_error is last.error
    for command in (Command.ANNOUNCE_START, START, STOP, Command.ANNOUNCE_SHUTDOWN):
        failure = raised()
        assert Run({command: [failure]}).error is failure.error


def test_an_error_outside_the_workers_is_wrapped_and_never_retried():
    failure = broke()
    run = Run({SUPERVISE: [failure]}, max_failures=-1)
    assert (type(run.error), run.error.controller_failure) == (ControllerError, failure.error)
    assert run.error.fault == Fault(FaultKind.SUNGLINT, "KeyError")


@pytest.mark.parametrize("max_failures", [0, 1])
@pytest.mark.parametrize("later", [STOP, Command.ANNOUNCE_DECISION, Command.ANNOUNCE_WORKER_ERRORS])
def test_a_training_error_outranks_a_later_error_which_becomes_a_note(max_failures, later):
    first = raised()
    run = Run({SUPERVISE: [first], later: [broke()]}, max_failures=max_failures)
    assert (run.machine.state, run.error) == (State.ERRORED, first.error)
    [note] = run.error.__notes__
    assert "Sunglint's own code (KeyError)" in note


def test_an_error_that_was_retried_is_not_the_next_attempts_first():
    later = broke()
    run = Run({SUPERVISE: [raised(), later]}, max_failures=1)
    assert run.error.controller_failure is later.error


def test_a_shutdown_error_after_success_is_not_retried_and_the_shutdown_goes_on():
    run = Run({STOP: [died()]}, max_failures=-1)
    assert run.states.endswith("RUNNING SHUTTING_DOWN ERRORED")
    assert [run.commands.count(each) for each in (STOP, Command.ANNOUNCE_SHUTDOWN)] == [1, 1]
    assert Command.ANNOUNCE_DECISION not in run.commands


def test_a_resize_begins_a_new_attempt_and_spends_no_budget():
    run = Run({SUPERVISE: [Done(SIZE)] * 2}, controller_failure_limit=0)
    assert run.states.count("RUNNING RESIZING SCHEDULING") == 2
    assert (run.entries[-1].state, run.entries[-1].attempt) == (State.FINISHED, 3)


@pytest.mark.parametrize(
    ("failure", "limit", "then"),
    [(died, 1, "RESCHEDULING"), (died, 0, "SHUTTING_DOWN"), (broke, 1, "SHUTTING_DOWN")],
)
def test_a_failure_to_stop_the_old_group_for_a_resize_goes_to_the_policy(failure, limit, then):
    run = Run({SUPERVISE: [Done(SIZE)], STOP: [failure()]}, controller_failure_limit=limit)
    assert (State.RESIZING, Command.ANNOUNCE_DECISION) in run.steps
    assert f"RESIZING {then}" in run.states


def test_training_may_finish_after_notices_of_preemption():
    run = Run({SUPERVISE: [Done(NOTICE)] * 2})
    assert run.states.endswith("RUNNING PREEMPTING PREEMPTING SHUTTING_DOWN FINISHED")
    assert run.entries[3].preemption_info == NOTICE


@pytest.mark.parametrize("short", [None, 0, 1, 2])
def test_workers_the_controller_and_preemption_have_a_budget_each(short):
    names = ["controller_failure_limit", "max_failures", "max_preemption_failures"]
    limits = {name: 1 if position == short else 2 for position, name in enumerate(names)}
    failures = [died(), died(), raised(), raised(), preempted(), preempted()]
    run = Run({START: failures[:2], SUPERVISE: failures[2:]}, **limits)
    assert run.error is (None if short is None else failures[2 * short + 1].error)


def test_a_node_lost_while_starting_is_retried_but_set_up_code_that_raises_is_not():
    lost = Failed(blame(RuntimeError(), FaultKind.SYSTEM, "node loss"))
    assert "SCHEDULING RESCHEDULING SCHEDULING RUNNING" in Run({START: [lost]}).states
    run = Run({START: [raised()]}, max_failures=-1)
    assert run.states.endswith("SCHEDULING SHUTTING_DOWN ERRORED")
    assert run.error.fault.kind is FaultKind.SUNGLINT


def test_workers_that_never_start_end_the_run():
    run = Run({START: [died() for _ in range(50)]})
    assert (run.machine.state, run.machine.current.attempt) == (State.ERRORED, 5)


def test_a_crash_loop_backs_off_until_it_makes_progress():
    progress = [False] * 10 + [True, False]
    run = Run({SUPERVISE: map(raised, progress)}, max_failures=-1)
    assert run.delays == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0, 0]


def test_a_policy_that_raises_ends_the_run_errored_after_cleaning_up():
    class Broken:
        def decide(self, error, state, progressed):
            raise ZeroDivisionError("in the policy")

    failure = raised()
    run = Run({SUPERVISE: [failure]}, Broken())
    assert (run.machine.state, run.error) == (State.ERRORED, failure.error)
    assert "ZeroDivisionError: in the policy" in run.error.__notes__[0]
    assert (State.SHUTTING_DOWN, STOP) in run.steps


@pytest.mark.parametrize("command", COMMANDS[State.FINISHED])
def test_a_failure_in_a_terminal_state_changes_nothing(command):
    run = Run({(State.FINISHED, command): [broke()]})
    assert (run.machine.state, run.error, len(run.machine.failures)) == (State.FINISHED, None, 1)
    assert Command.ANNOUNCE_RESULT in run.commands


EVERY_LIVE_STATE = {
    START: lambda: [died()],
    SUPERVISE: lambda: [Done(SIZE), Done(NOTICE), preempted()],
}


@pytest.mark.parametrize("state", [state for state in State if not state.is_terminal])
def test_an_interruption_aborts_in_every_state_and_every_step_of_the_abort_runs(state):
    for command in COMMANDS[state]:
        script = {key: events() for key, events in EVERY_LIVE_STATE.items()}
        script[state, command] = [CTRL_C]
        script[Command.ANNOUNCE_ABORT] = [broke()]
        script[Command.ABORT_WORKERS] = [CTRL_C]
        run = Run(script)
        assert run.states.endswith(f"{state.name} ABORTED")
        assert run.entries[-1].fault == Fault(FaultKind.ABORT, "SIGINT")
        assert [each for at, each in run.steps if at is State.ABORTED and each in COMMANDS[at]] == [
            *COMMANDS[State.ABORTED]
        ]
        assert run.machine.interruption is CTRL_C.signal


def test_every_one_of_the_eleven_states_is_in_the_tables_and_can_be_reached():
    assert len(State) == 11
    assert set(TRANSITIONS) == set(COMMANDS) == set(State)
    assert all(state.is_terminal == (not row) for state, row in TRANSITIONS.items())
    targets = {target for row in TRANSITIONS.values() for target in row.values()}
    assert targets == set(State) - {State.INITIALIZING}


class AlwaysRetry:
    def decide(self, error, state, progressed):
        return Verdict(FailureDecision.RETRY)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.randoms(use_true_random=True), st.integers(0, 3), st.booleans())
def test_any_events_end_in_a_terminal_state_with_no_workers_left(random, max_failures, reckless):
    def answer(command):
        if command is SUPERVISE and random.random() < 0.8:
            return random.choice([Done(SIZE), Done(NOTICE), raised(), died(), preempted()])
        if random.random() < 0.06:
            return random.choice([raised(), died(), died(), broke(), CTRL_C])
        return None

    run = Run(policy=AlwaysRetry() if reckless else None, answer=answer, max_failures=max_failures)
    machine, has_workers = run.machine, False
    assert machine.state.is_terminal
    for command in run.commands:
        assert not (has_workers and command is START)
        if command in (START, STOP, Command.ABORT_WORKERS):
            has_workers = command is START
    assert not has_workers
    assert run.states.count("SHUTTING_DOWN") <= 1
    if machine.state is State.ABORTED:
        assert machine.interruption is not None
    else:
        assert (machine.state is State.ERRORED) == (machine.error is not None)
        assert run.commands.count(Command.ANNOUNCE_SHUTDOWN) == 1
    if not reckless:
        restarts = [each for each in run.entries if each.state is State.RESTARTING]
        charged = [
            each for each in restarts if type(each.training_failed_error) is WorkerGroupError
        ]
        assert len(charged) <= max_failures
