"""`split`, `weights`, `beside` and `pairs`, and what else follows the ranks, on gloo."""

import pytest

from runner.errors import ConfigError
from tests.cluster.test_fleet import machine, plan

TRAFFIC = """
bench:
  split:
    kind: collective
    op: [all_gather, broadcast, barrier]
    axes: {world_size: 4, size: 64KiB}
    split: rank < 1
  uneven: {kind: collective, op: all_to_all, world_size: 4, size: 3KiB, weights: 0 if src == 3 or dst == 2 else dst + 1}
"""


@pytest.mark.dynamo
def test_groups_and_uneven_shares_are_checked_traced_and_have_their_own_figures(measure, kernrig):
    gathered, *others, uneven = measure(kernrig.write("t.yaml", TRAFFIC), "trace=2").results
    assert all(each.checked and each.trace.counted == [2] * 4 for each in (gathered, *others, uneven))
    assert gathered.axes["split"] == 2 and [group.ranks for group in gathered.groups] == [[0], [1, 2, 3]]
    assert gathered.metrics["time_us"] == max(group.time_us for group in gathered.groups)
    of_three = gathered.groups[1]
    assert of_three.busbw_gb_s == pytest.approx(65520 * 2 / 3 / of_three.time_us / 1e3)
    # Rank 3 gets four sevenths of three buffers, each rounded down to 16 bytes.
    assert uneven.metrics["size_bytes"] == 3 * 1744
    assert uneven.metrics["busbw_gb_s"] == pytest.approx(3 * 1744 * 3 / 4 / uneven.metrics["time_us"] / 1e3)


def test_a_late_rank_in_one_group_is_the_only_one_blamed(measure, kernrig):
    text = "{kind: collective, op: all_reduce, world_size: 4, size: 1KiB, split: rank % 2, "
    text += "straggler: {rank: 3, delay: 1h}}"
    (result,) = measure(kernrig.write("t.yaml", text), "timeout.op=500ms", code=1).results
    assert (result.status, result.culprits) == ("timeout", [3])


BESIDE = """
bench:
  both: {kind: collective, op: all_reduce, axes: {size: 1KiB, s: 0.02}, beside: nap}
  nap: {kind: python, call: time.sleep, axes: {s: [0, 0.02]}, args: [s]}
"""


def test_a_kernel_runs_beside_a_collective_and_each_is_also_timed_alone(measure, kernrig):
    file = kernrig.write("t.yaml", BESIDE)
    both = measure(file).results[0]
    time_us, compute_us, alone_us = (both.metrics[name] for name in ("time_us", "compute_us", "alone_us"))
    assert both.checked and min(time_us, compute_us) >= 20_000
    hidden = (compute_us + alone_us - time_us) / min(compute_us, alone_us)
    assert both.metrics["overlap_pct"] == pytest.approx(100 * min(1, max(0, hidden)))
    with pytest.raises(ConfigError, match="must have one case, and has 2"):
        measure(kernrig.write("u.yaml", BESIDE.replace(", s: 0.02}", "}")))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("op: all_reduce, weights: 1", "is for op: all_to_all"),
        ("op: all_to_all, weights: dst - 1", "-1 is no number of 0 or more .from rank 0 to rank 0"),
        ("op: all_reduce, split: {by: rank}", "a mapping names no group"),
        ("op: all_reduce, split: rank, group: [0]", "not both"),
        ("op: all_reduce, split: rnk", "Did you mean 'rank'"),
        ("op: all_reduce, split: [rank % 2, rank // 2]", "is one expression"),
        ("op: reduce, pairs: ranks, root: '0..world_size-1:+1'", "a world of its own"),
        ("op: reduce, world_size: 4, split: rank % 2, root: 2", "counts within each group"),
        ("op: all_reduce, pair_rounds: 2", "needs `pairs`"),
        ("op: all_reduce, beside: absent", "not among the selected"),
        ("op: all_reduce, trace: 1, measure: {duration: 1s}", "cannot have `trace`"),
    ],
)
def test_what_cannot_be_meant_is_refused(measure, kernrig, keys, message):
    with pytest.raises(ConfigError, match=message):
        measure(kernrig.write("t.yaml", f"{{kind: collective, size: 1KiB, {keys}}}"))


def test_a_range_follows_the_world():
    words = ("bench=broadcast", "world_size=[2,3]", "size=1KiB*world_size..3KiB:+1KiB", "root=0..world_size-1:+1")
    cases = plan([machine("a")], *words)
    found = [(case.axes["world_size"], case.axes["size"] // 1024, case.values["root"]) for case in cases]
    assert sorted(found) == [(2, 2, 0), (2, 2, 1), (2, 3, 0), (2, 3, 1), (3, 3, 0), (3, 3, 1), (3, 3, 2)]


def test_a_shape_sees_its_rank_and_a_requirement_its_hosts(measure, kernrig):
    kernrig.write("own.py", "import torch.distributed as d\ndef f(x):\n    assert len(x) == 1 + d.get_rank()")
    text = "kind: python\ncall: own.py:f\naxes: {world_size: 2}\nargs: [x]\nrequire: hosts > 1\n"
    text += "tensors: {x: {shape: [1 + rank]}}"
    assert [each.status for each in measure(kernrig.write("t.yaml", text), code=1).results] == ["missed"]
