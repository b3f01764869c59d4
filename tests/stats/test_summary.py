from functools import partial

import pytest

from runner.kinds.collective.kind import CollectiveKind
from runner.kinds.python.kind import PythonKind
from runner.peaks import headroom, peak_tflops
from runner.results.measurement import Measurement
from runner.stats.summary import DevicePeaks, summarise


def summary(*times, op=None, **fields):
    kind, names = CollectiveKind() if op else PythonKind(), {"op": op}
    measurements = [Measurement(times_us=row, **fields) for row in times]
    return summarise(measurements, kind.waiting(names), partial(kind.rates, names))


def test_the_headline_is_the_median_of_each_samples_slowest_rank():
    found = summary([1, 50, 3], [], [40, 2, 30], op="all_reduce", work={"size_bytes": 8000, "ranks": 2})
    assert (found.metrics["time_us"], found.metrics["skew_us"], found.rank_times_us) == (40, 39, {0: 3, 2: 30})
    assert found.metrics["busbw_gb_s"] == pytest.approx(0.2)


def test_rates():
    metrics = summary([2.0], work={"bytes": 4e6, "flops": 1e9, "items": 10}, peak_bytes_per_s=4e12).metrics
    rates = [metrics[name] for name in ("bandwidth_gb_s", "bandwidth_pct", "tflops", "items_per_s")]
    assert rates == pytest.approx([2000, 50, 500, 5e6])


def test_what_was_not_measured_is_absent():
    metrics = summary([2.0], op="barrier", work={"size_bytes": 0, "ranks": 2}).metrics
    assert not {"noise_pct", "skew_us", "size_bytes", "algbw_gb_s", "bandwidth_gb_s"} & metrics.keys()


@pytest.mark.parametrize(
    ("found", "warning"),
    [
        (summary([10] * 40), None),
        (summary([10, 20] * 20), "high noise"),
        (summary([100 + step for step in range(30)]), "drift: the calls got slower"),
        (summary([1] * 10, work={"bytes": 2e6}, peak_bytes_per_s=1e12), "above the device's peak"),
        (summary([9000] * 5, [100] * 5, [9100] * 5, op="all_reduce"), "rank 1 is steadily late"),
        (summary([100] * 5, [9000] * 5), "rank 1 is steadily late"),
        (summary([9000, 100] * 3, [100, 9000] * 3, op="all_reduce"), None),
        (summary([9000] * 5, [3000] * 5, op="broadcast"), None),
    ],
)
def test_warnings(found, warning):
    assert [warning in each.text for each in found.warnings] == [True] if warning else found.warnings == []


@pytest.mark.parametrize("op", ["sendrecv", "broadcast"])
def test_a_rank_that_is_done_early_and_then_waits_is_not_late(op):
    def codes(idle_us):
        ranks = [Measurement(times_us=[100] * 5, idle_us=idle_us), Measurement(times_us=[9000] * 5, idle_us=50)]
        return [each.code for each in summarise(ranks, CollectiveKind().waiting({"op": op})).warnings]

    assert (codes(8950), codes(60)) == ([], ["late_rank:0"])


@pytest.mark.parametrize(
    ("name", "tflops", "warns"),
    [("NVIDIA GeForce RTX 5090", 224, False), ("NVIDIA GeForce RTX 5090", 419, True), ("NVIDIA A100", 330, True)],
)
def test_only_a_geforce_may_run_above_its_published_peak(name, tflops, warns):
    peaks = DevicePeaks(peak_tflops(name, "bfloat16"), headroom=headroom(name))
    found = summarise([Measurement(times_us=[1.0], work={"flops": tflops * 1e6})], peaks=peaks)
    assert found.metrics["flops_pct"] > 100 and bool(found.warnings) == warns
