"""The pure parts of the ranks' meetings: the barrier, the queue of reports and the clocks."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.train import WorkerGroupError
from sunglint.train._group.barrier import Barrier, ranks_ahead
from sunglint.train._group.report_queue import ReportQueue
from sunglint.train._group.stalls import Reminder, StallClock
from sunglint.train._worker.messages import Call, Line, Meet, Report

quick = settings(max_examples=60, derandomize=True, deadline=None)


def arrival(call, where="loop.py:1"):
    return Report(where, {}) if call is Call.REPORT else Meet(where, call)


@quick
@given(st.data())
def test_ranks_finish_if_they_make_the_same_calls_and_otherwise_get_an_error(data):
    calls = st.lists(st.sampled_from(Call), max_size=4)
    common = data.draw(calls)
    programs = data.draw(st.lists(st.one_of(st.just(common), calls), min_size=1, max_size=4))
    barrier, left, met = Barrier(len(programs)), dict(enumerate(map(list, programs))), []

    def run():
        while left:
            free = [rank for rank in left if rank not in barrier.waiting]
            assert free, "deadlock"
            rank = data.draw(st.sampled_from(free))
            if not left[rank]:
                del left[rank]
                barrier.leave(rank)
            elif meeting := barrier.arrive(rank, arrival(left[rank].pop(0)), 0):
                assert list(meeting) == list(range(len(programs)))
                met.append(meeting[0].call)

    if all(program == programs[0] for program in programs):
        run()
        assert met == programs[0]
    else:
        with pytest.raises(WorkerGroupError):
            run()


def test_ranks_at_different_calls_are_named_with_their_lines():
    barrier = Barrier(3)
    barrier.arrive(2, arrival(Call.REPORT, "a.py:7"), 0)
    barrier.arrive(0, arrival(Call.REPORT, "a.py:7"), 0)
    expected = r"Ranks 0, 2 called report\(\) at a.py:7, but rank 1 called barrier\(\) at a.py:9"
    with pytest.raises(WorkerGroupError, match=expected) as info:
        barrier.arrive(1, arrival(Call.BARRIER, "a.py:9"), 0)
    assert info.value.fault.kind == "training_code"


@pytest.mark.parametrize("call", Call)
def test_only_reports_and_preemption_notices_do_without_a_dropped_rank(call):
    barrier = Barrier(2)
    barrier.arrive(0, arrival(call), 5)
    assert barrier.since == 5
    is_relaxed = call in (Call.REPORT, Call.PREEMPTION)
    assert barrier.drop(1) == ({0: arrival(call)} if is_relaxed else None)
    assert barrier.can_never_meet() != is_relaxed


def test_only_a_rank_with_more_collectives_than_a_waiting_one_is_ahead():
    assert ranks_ahead({0: 3, 1: 4, 2: 3, 3: None}, [0], [1, 2, 3]) == [1]
    assert ranks_ahead({0: None, 1: 4}, [0], [1]) == []


@quick
@given(st.lists(st.sets(st.integers(0, 2)), max_size=5), st.randoms())
def test_reports_complete_in_order_however_the_uploads_interleave(uploaders, random):
    queue, owed, done = ReportQueue(), [], []
    for number, ranks in enumerate(uploaders):
        reports = {r: Report("", {}, has_checkpoint=r in ranks) for r in range(3)}
        queue.add(reports, None, number)
        owed += ranks
    random.shuffle(owed)
    turns = {r: iter([n for n, ranks in enumerate(uploaders) if r in ranks]) for r in range(3)}
    for rank in [*owed, None]:
        while pending := queue.pop_complete():
            done.append((pending.since, pending.names))
        if rank is not None:
            queue.uploaded(rank, str(next(turns[rank])))
    assert done == [(n, dict.fromkeys(ranks, str(n))) for n, ranks in enumerate(uploaders)]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_rank_without_files_waits_for_the_commit_unless_the_upload_is_async(in_background):
    uploader = Report("", {}, has_checkpoint=True, in_background=in_background)
    pending = ReportQueue().add({0: uploader, 1: Report("", {})}, None, 0)
    expected = ([1], []) if in_background else ([], [(1, Line.CALLS)])
    assert (pending.released, pending.listeners) == expected


def test_a_reminder_comes_at_doubling_intervals_and_starts_afresh_with_each_wait():
    reminder = Reminder(2)
    reminder.follow(100)
    assert [now for now in range(100, 120) if reminder.take(now)] == [102, 104, 108, 116]
    reminder.follow(None)
    assert (reminder.due_at, reminder.take(1000)) == (math.inf, None)
    reminder.follow(200)
    assert reminder.due_at == 202


def test_a_long_epoch_is_warned_about_once_and_the_timeout_stays_as_it_was_set():
    clock, warnings = StallClock(10, 40, 0), []
    for now in range(1, 131):
        assert clock.has_timed_out(now) == (now == 130)
        if clock.take_warning(now):
            warnings.append(now)
        if now in (15, 30, 45, 60, 75, 90):
            clock.progress(now)
    assert warnings == [10, 120]
    assert StallClock(None, None, 0).due_at == math.inf
