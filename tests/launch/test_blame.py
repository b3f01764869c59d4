"""States that real ranks reach only on a GPU, or by a race."""

import pytest

from runner.launch.blame import RankState, assign_blame
from runner.protocol import Beat, Failed


def rank(operations, waiting=True, cause=None, earlier=(), clock=0, **fields):
    """Its last beat is at 10 s. `earlier` has the time, the operations and the waiting of those before."""
    failure = cause and Failed(cause=cause, summary="text", traceback="")
    state = RankState(answered=True, failure=failure, stopped_at=10 if cause or fields else None, **fields)
    for at, count, waits in (*earlier, (10, operations, waiting)):
        state.hear(Beat(progress=(4, count), waiting=waits, clock_s=at + clock), now=at)
    return state


def blame(*states, first=0):
    fault = assign_blame(states, first, 1.0, "timeout.case=5s", moving=False)
    return fault.status, fault.culprits


def test_ranks_that_nccls_watchdog_killed_are_not_at_fault():
    killed = {"exit_code": -6, "tail": "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9"}
    assert blame(rank(9, False, **killed), rank(8, False), rank(9, False)) == ("timeout", [1])
    aborting = RankState(tail=killed["tail"])  # and so no longer answering
    assert blame(rank(9, False, **killed), aborting, rank(9, False)) == ("timeout", [2])


def test_a_rank_that_arrives_just_too_late_is_named_whatever_its_hosts_clock_says():
    late = rank(5, cause="peer", earlier=[(9.8, 4, False)], clock=-3000)
    failing = rank(5, waiting=False, earlier=[(9.8, 5, True)], clock=500)
    assert blame(rank(5, cause="timeout"), failing, late) == ("timeout", [2])
    assert blame(rank(5, cause="timeout"), failing, rank(5, cause="peer")) == ("timeout", [])


def test_a_beat_from_before_the_wait_counts_for_nothing_however_late_it_comes():
    stale = rank(5, earlier=[(8, 3, True)])
    stale.heard.insert(1, (9.9, Beat(progress=(4, 4), waiting=False, clock_s=8.9)))
    assert blame(rank(5, cause="timeout"), stale, rank(5, cause="peer")) == ("timeout", [])


def test_a_death_explains_the_lost_connection_that_was_reported_first():
    assert blame(rank(5, cause="peer"), rank(5, exit_code=-9)) == ("crashed", [1])


def test_nobody_is_named_where_all_came_equally_far():
    assert blame(rank(5, cause="timeout"), rank(5, cause="peer"), rank(5)) == ("timeout", [])


def test_a_cut_link_between_two_ranks_blames_neither():
    assert blame(rank(5, cause="timeout"), rank(5)) == ("timeout", [])


def test_all_that_raise_the_same_are_named():
    assert blame(rank(0, cause="raised"), rank(0, cause="raised")) == ("error", [0, 1])


def test_a_stall_is_judged_by_the_ranks_own_pace():
    quick, slow = RankState(), RankState()
    for step in range(1, 4):
        quick.hear(Beat(progress=(step, 0), waiting=True), now=step / 10)
        slow.hear(Beat(progress=(step, 0), waiting=True), now=step * 10)
    assert (quick.moving(now=0.5), quick.moving(now=1.5)) == (True, False)
    assert (slow.moving(now=39), slow.moving(now=60)) == (True, False)


def test_where_no_rank_answers_only_the_one_that_is_behind_is_named():
    states = [RankState(beat=Beat(progress=(4, operations), waiting=True)) for operations in (9, 8, 9)]
    assert blame(*states, first=None) == ("timeout", [1])


def test_several_ranks_that_are_busy_at_the_deadline_are_not_named():
    assert blame(rank(5), rank(4, waiting=False), rank(5), first=None) == ("timeout", [1])
    assert blame(rank(5), rank(4, waiting=False), rank(4, waiting=False), first=None) == ("timeout", [])


def test_a_rank_that_gave_up_waiting_is_never_the_late_one():
    assert blame(rank(5, cause="timeout"), rank(6), rank(6)) == ("timeout", [])


def test_a_rank_that_raises_something_else_may_only_be_following():
    first, same, other = (
        RankState(failure=Failed(cause="raised", summary=summary, traceback=""))
        for summary in ("mine", "mine", "other")
    )
    assert blame(first, other, same) == ("error", [0, 2])


def test_a_silent_rank_is_named_even_if_all_had_been_moving():
    fault = assign_blame([rank(5), RankState()], None, 1.0, "timeout.case=5s", moving=True)
    assert fault.culprits == [1]


def said(output, **fields):
    state = rank(5, **fields)
    state.read(output)
    state.read("frame #1: <unknown function>\n" * 2000)
    return state


NCCL = "[Rank 0] NCCL error: it failed, NCCL version 2.29.7\n{}: A call failed.\nLast error:\nNET/IB: peer 10.0.0.2\n"


def test_a_network_error_names_nobody_unless_another_rank_died():
    reporter = said(NCCL.format("ncclRemoteError"), exit_code=-6)
    fault = assign_blame([reporter, RankState()], 0, 1.0, "", moving=False)
    assert (fault.status, fault.culprits) == ("error", [])
    assert fault.reason.endswith("ncclRemoteError: NET/IB: peer 10.0.0.2")
    assert blame(reporter, rank(5, exit_code=-9)) == ("crashed", [1])


def test_an_error_of_a_ranks_own_gpu_names_it_with_nccls_words():
    fault = assign_blame([said(NCCL.format("ncclUnhandledCudaError"), exit_code=-6), rank(5)], 0, 1.0, "", False)
    assert fault.culprits == [0] and "ncclUnhandledCudaError" in fault.reason and "frame" not in fault.reason


@pytest.mark.parametrize("cause", ["peer", "timeout"])
def test_the_rank_that_is_said_to_have_given_up_is_the_one_that_waited(cause):
    late = rank(5, cause=cause, earlier=[(9.8, 4, False)])
    fault = assign_blame([rank(5, cause="timeout"), late], 1, 1.0, "", moving=False)
    assert fault.reason == "rank 1 did not arrive; rank 0 gave up after timeout.op=1s"
