"""States that real ranks reach only on a GPU, or by a race."""

from runner.execute.blame import RankState, assign_blame
from runner.protocol import Beat, Failed


def rank(operations, waiting=True, cause=None, earlier=None, **fields):
    beat = Beat(progress=(4, operations), waiting=waiting)
    before = Beat(progress=(4, operations if earlier is None else earlier), waiting=waiting)
    failure = cause and Failed(cause=cause, summary="text", traceback="")
    return RankState(beat=beat, earlier=before, answered=True, failure=failure, **fields)


def blame(*states, first=0):
    fault = assign_blame(states, first, 1.0, "timeout.case=5s", moving=False)
    return fault.status, fault.culprits


def test_ranks_that_nccls_watchdog_killed_are_not_at_fault():
    killed = {"exit_code": -6, "tail": "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9"}
    assert blame(rank(9, False, **killed), rank(8, False), rank(9, False)) == ("timeout", [1])
    aborting = RankState(tail=killed["tail"])  # and so no longer answering
    assert blame(rank(9, False, **killed), aborting, rank(9, False)) == ("timeout", [2])


def test_a_rank_that_arrives_just_too_late_is_still_named():
    assert blame(rank(5, cause="timeout"), rank(5, cause="peer"), rank(5, cause="peer", earlier=4)) == ("timeout", [2])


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
