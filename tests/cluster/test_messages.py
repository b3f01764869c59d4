"""Signed lines, and the cases that a host finds in its own jobs."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.errors import ClusterError, ConfigError
from runner.launch.fleet import Fleet, share_out
from runner.launch.multinode.follower import OwnJobs
from runner.launch.multinode.transport import Signer, read_key
from runner.launch.orders import Orders
from runner.plan.planner import plan_job
from runner.protocol import CaseName, Pass, Place
from tests.cluster.test_fleet import machine

KEY = b"k" * 16


def introduced(key=KEY):
    first, second = Signer(key, 0), Signer(key, 1)
    assert not first.open(*second.seal(0, b"hello")).is_fresh
    return first, second


@given(st.binary(min_size=1), st.data())
def test_a_line_that_is_changed_anywhere_is_rejected(payload, data):
    first, second = introduced()
    (line,) = first.seal(1, payload)
    changed = bytearray(line)
    changed[data.draw(st.integers(0, len(line) - 1))] ^= data.draw(st.integers(1, 255))
    assert second.open(bytes(changed)) is None and second.rejected == 1
    assert second.open(line) == (0, payload, True)
    assert second.open(line) is None


def test_a_line_is_good_only_with_its_key_in_its_launch_and_for_its_receiver():
    first, second = introduced()
    (line,) = first.seal(1, b"order")
    assert [other.open(line) for other in (Signer(KEY, 1), Signer(KEY, 2), first)] == [None] * 3
    assert second.open(*Signer(b"", 0).seal(1, b"order")) is None


def test_a_line_that_is_taken_away_is_noticed():
    first, second = introduced()
    first.seal(1, b"taken")
    with pytest.raises(ClusterError, match="was lost"):
        second.open(*first.seal(1, b"next"))


def test_a_message_may_be_larger_than_the_store_takes():
    first, second = introduced()
    lines = first.seal(1, payload := bytes(range(251)) * 40_000)
    assert max(map(len, lines)) < 8 << 20 and [second.open(line) for line in lines][-1].payload == payload


def test_a_short_key_is_refused():
    with pytest.raises(ConfigError, match="fewer than 16"):
        read_key({"KERNRIG_KEY": "hunter2"})


def job_of(request):
    (job,) = Jobs(request).expand()
    return job


def named_cases(request, gpus):
    """The first host's cases that reach others, each with its name as it arrives."""
    job, machines = job_of(request), share_out([machine(host, *range(gpus)) for host in "abc"], [0, 1, 2])
    fleet = Fleet(None, SimpleNamespace(hosts=[], nodes=[], store="", job_number=lambda *_: 0))
    fleet.survey = lambda _: machines
    fleet.share(job)
    for case in plan_job(job, fleet.survey, lambda _: None, {}):
        orders = Orders(job.config, case.benchmark, None)
        if not case.skip and (name := fleet.name_of(case, orders)):
            yield case, orders, CaseName.model_validate_json(name.model_dump_json())


@pytest.mark.parametrize("gpus", [0, 2])
@pytest.mark.parametrize(
    "overrides",
    [
        ["suite=collectives", "world_size=[2,all]", "size=1KiB..4KiB"],
        ["suite=acceptance"],
        ["bench=copy", "device=all", "dtype=[fp32,bf16]", "env.MY_TOKEN=[swordfish-01,swordfish-02]"],
    ],
)
def test_another_host_makes_the_same_orders_from_a_name(overrides, gpus):
    own, work = OwnJobs([job_of(request := Request(overrides=overrides)).config]), Pass(case="any")
    cases = list(named_cases(request, gpus))
    assert cases
    for case, orders, name in cases:
        theirs = own.case(name)
        assert theirs.task(work, theirs) == orders.task(None, case.values, work)
        assert (theirs.env, theirs.backend) == (case.env, case.backend) and "swordfish" not in name.model_dump_json()


GUARDED = {
    "kind": "python",
    "call": "time.sleep",
    "axes": {"world_size": 2, "n": [1, 2, 3], "text": ["a", "b"]},
    "points": [{"p": 1, "q": 2}, {"p": 3, "q": 4}],
    "where": "n != 3",
    "device": "cpu",
}
VALUES = st.sampled_from([1, 2, 3, 4, "a", "b", "c", None, 1.0, True, "2"])


@pytest.fixture(scope="module")
def guarded():
    request = Request(data={"bench": {"guarded": GUARDED}})
    return OwnJobs([job_of(request).config]), list(named_cases(request, 0))


@given(st.data(), st.dictionaries(st.sampled_from(["world_size", "n", "text", "p", "q", "other"]), VALUES, max_size=2))
def test_whatever_values_are_named_only_a_planned_case_is_found(guarded, data, changes):
    own, cases = guarded
    name = data.draw(st.sampled_from(cases))[2]
    values = name.values | changes
    planned = [repr(sorted(one.values.items())) for *_, one in cases]
    try:
        own_case = own.case(name.model_copy(update={"values": values}))
    except ClusterError:
        assert repr(sorted(values.items())) not in planned
    else:
        assert own_case.values in [case.values for case, *_ in cases]


def test_a_device_a_pass_or_a_benchmark_that_the_command_does_not_name_is_refused(guarded):
    own, ((*_, name), *_) = guarded
    case = own.case(name)
    place = Place(rank=1, world_size=2, device="cpu", shown_device="cpu", cores=1, group="0" * 16, spans_processes=1)
    assert case.join(place, "tcp:first:1/k").store == f"tcp:first:1/k/group-{'0' * 16}"
    for change in ({"job": 1}, {"bench": "other"}, {"variant": "other"}, {"device_type": "cuda"}):
        with pytest.raises(ClusterError, match="does not name"):
            own.case(name.model_copy(update=change))
    for change in ({"device": "cuda:0"}, {"world_size": 3}):
        with pytest.raises(ClusterError, match="does not name"):
            case.join(place.model_copy(update=change), "")
    for change in ({"passes": ["counters"]}, {"passes": ["trace"]}, {"window": 0}):
        with pytest.raises(ClusterError, match="does not name"):
            case.task(Pass(case="any", **change), case)
