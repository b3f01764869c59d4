"""Finding the bad host: on simulated pairs, and over real links."""

import itertools
import json
import random
import re

import pytest

from runner.config.benchmark import Pairing
from runner.plan.placement import Slot, pairs_of, round_robin
from runner.results.records import GroupResult, RankResult, Result
from runner.results.suspects import find_suspects, pair_tables
from tests.browser import needs_chromium, open_page
from tests.cluster.test_fleet import machine, plan


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_every_pair_meets_once_in_about_as_many_rounds_as_there_are_hosts(count):
    rounds = list(round_robin(count))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2)) and len(rounds) <= count
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def result(hosts, time_us, **fields):
    fields = {"status": "ok", "axes": {}, "metrics": {"time_us": time_us, "time_min_us": 0.97 * time_us}, **fields}
    ranks = [RankResult(rank=rank, host=host, device="cpu") for rank, host in enumerate(hosts)]
    case = f"b{fields['axes']}"
    return Result(case=case, bench="b", kind="collective", host=hosts[0], device="cpu", ranks=ranks, **fields)


def of_pair(names, time_us, **fields):
    return result(names, time_us, axes={"pair": "+".join(names)}, method={"pairs": "hosts"}, **fields)


def named(results):
    return sorted(suspect.host for suspect in find_suspects(results, {}))


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_a_few_rounds_and_their_retests_find_the_bad_ones_of_256_hosts(count, rounds):
    hosts, generator = [f"n{number}" for number in range(256)], random.Random(count)
    first = [pair.names for pair in pairs_of([Slot(0, host, "cpu") for host in hosts], Pairing("hosts", rounds))]
    bad = [*first[0], *generator.sample(hosts[1:-1], 3)][:count]  # two of them meet each other

    def measured(pairs):
        return [of_pair(names, generator.gauss(100, 3) * (1.6 if set(names) & set(bad) else 1)) for names in pairs]

    results = measured(first)
    while pairs := pair_tables(results)[0].retests(hosts):
        assert len(set(itertools.chain(*pairs))) == 2 * len(pairs)
        results += measured(pairs)
    assert named(results) == sorted(bad) and len(results) <= len(first) + 4 * count


def test_one_slow_path_and_a_noisy_host_make_no_suspect_but_failures_do():
    pairs = list(itertools.combinations("abcd", 2))
    assert named([of_pair(names, 300 if names == ("a", "b") else 100) for names in pairs]) == []
    noisy = {"metrics": {"time_us": 300, "time_min_us": 100}}
    assert named([of_pair(names, 100, **noisy if "a" in names else {}) for names in pairs]) == []
    few = {"metrics": {"time_us": 300, "samples": 3}}
    assert named([of_pair(names, 100, **few if "a" in names else {}) for names in pairs]) == []
    failed = {"status": "wrong", "metrics": {}}
    assert named([of_pair(names, 100, **failed if "c" in names else {}) for names in pairs]) == ["c"]
    assert named([of_pair(names, 100 if names == ("a", "b") else 300) for names in pairs]) == ["c", "d"]


def test_a_slow_device_and_a_host_that_is_slow_within_are_suspects():
    assert named([result(host, time_us) for host, time_us in zip("abc", (100, 110, 250), strict=True)]) == ["c"]
    pair = [result("a", 100), result("b", 150)]
    assert (named(pair), named([record.model_copy(update={"device": "cuda:0"}) for record in pair])) == ([], ["b"])
    groups = [GroupResult(ranks=[at, at + 1], time_us=time_us) for at, time_us in ((0, 100), (2, 250), (4, 105))]
    assert named([result("aabbcc", 200, groups=groups)]) == ["b"]


def test_a_pair_has_all_the_devices_of_both_hosts_and_a_split_sees_the_hosts():
    cases = plan([machine(host, 0, 1) for host in "abc"], "suite=acceptance")
    pairs = {case.axes["pair"]: [slot.host for slot in case.slots] for case in cases if case.pair}
    assert pairs == {"a+b": list("aabb"), "a+c": list("aacc"), "b+c": list("bbcc")}
    assert [case.axes["split"] for case in cases if case.bench == "within_hosts"] == [3]
    where = "bench.all_reduce.where=\"hosts == 2 and 'H100' in device_name\""
    chosen = plan([machine(host, 0, 1) for host in "abc"], "bench=all_reduce", "size=1KiB", "world_size=[2,4,6]", where)
    assert [len(case.slots) for case in chosen] == [4]


@pytest.mark.slow
def test_the_host_that_receives_slowly_is_named_after_a_retest_and_nobody_is_called_late(network):
    net = network(4)
    for host in net.hosts:
        net.limit(host, 30 if host.name == "node2" else 200, 200)
    words = ["suite=acceptance", "bench=between_hosts", "bench.between_hosts.pair_rounds=1", "fail_on=suspect"]
    launches = [net.by_hand(rank, 4, *words, "measure.samples=10", "mlflow.enabled=false") for rank in range(4)]
    for launch in launches:
        launch.wait(code=1)
    folder, results = net.hosts[0].folder / "outputs/latest", net.hosts[0].results()
    (suspect,) = json.loads((folder / "run.json").read_text())["suspects"]
    assert suspect["host"] == "node2" and "it receives slowly" in suspect["reason"]
    assert "Suspects:\n  node2: " in launches[0].stdout and "(fail_on has suspect)" in launches[0].stderr
    assert any(record["method"].get("retest") for record in results) and len(results) < 6
    assert not [code for record in results for code in record["warning_codes"] if code.startswith("late_rank")]
    assert 'title="node1 to node2: ' in (folder / "report.html").read_text()


@needs_chromium
@pytest.mark.slow
def test_the_page_opens_with_the_slow_host_and_its_map_shows_the_direction(network):
    net = network(3)
    for host in net.hosts:
        net.limit(host, 30 if host.name == "node1" else 200, 200)
    words = ["suite=acceptance", "bench=between_hosts", "fail_on=suspect", "measure.samples=10", "mlflow.enabled=false"]
    for launch in [net.by_hand(rank, 3, *words) for rank in range(3)]:
        launch.wait(code=1)
    with open_page() as page:
        page.goto((net.hosts[0].folder / "outputs/latest/report.html").as_uri())
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator(".answer").first.inner_text() == "Failed: there is 1 suspect, and fail_on has suspect."
            suspect = page.locator("header .note.failed")
            assert re.fullmatch(r"node1: .* with node0, node2; it receives slowly.*", suspect.inner_text())
            assert suspect.bounding_box()["y"] < 400
        rows = page.locator("table.heat").last.locator("tr:has(td)").all()
        cells = [row.locator("td").all_inner_texts() for row in rows]
    rates = {(source, target): float(cells[source][target]) for source, target in itertools.permutations(range(3), 2)}
    assert sorted(sorted(rates, key=rates.get)[:2]) == [(0, 1), (2, 1)]
    assert max(rates[0, 1], rates[2, 1]) <= 30 / 8e3 * 1.2  # GB/s, at the link's limit in Mbit/s
