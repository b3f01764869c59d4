"""Winners, mean speed-ups, shares of the peak and the user's own metrics."""

import csv
import io

import pytest

import runner
from runner.errors import ConfigError
from runner.peaks import peak_tflops
from tests.folders import make_run, make_sweep, result
from tests.planning import plan

TIMES = {(1, 32): 10, (1, 64): 10.1, (1, 128): 20, (2, 32): 30, (2, 64): 15}


def report(capsys, run, *words):
    runner.run("report", run, *words)
    return capsys.readouterr().out


def test_the_winner_of_each_shape_and_those_within_its_noise(tmp_path, capsys):
    results = [result(axes={"block": block, "n": n}, time_us=time) for (n, block), time in TIMES.items()]
    results += [result(axes={"block": 128, "n": n}, status="wrong", reason="no") for n in (2, 3)]
    run = make_run(tmp_path, results).path
    rows = list(csv.DictReader(io.StringIO(report(capsys, run, "--best", "block", "--format", "csv"))))
    kept = [(row["n"], row["block"], row["status"], row["within_noise"]) for row in rows]
    assert kept == [("1", "32", "ok", "block=64"), ("2", "64", "ok", ""), ("3", "128", "wrong", "")]
    for name in ("table", "md", "html"):
        text = report(capsys, run, "--best", "block", "--format", name)
        assert "block=64" in text and "15.0 µs" in text and "20.0 µs" not in text
    with pytest.raises(ConfigError, match="Did you mean 'block'"):
        report(capsys, run, "--best", "blok")


def test_a_case_that_missed_a_requirement_is_not_the_best(tmp_path, capsys):
    results = [result(axes={"block": 1}, time_us=5, status="missed"), result(axes={"block": 2}, time_us=9)]
    text = report(capsys, make_run(tmp_path, results).path, "--best", "block", "--format", "csv")
    assert [row["block"] for row in csv.DictReader(io.StringIO(text))] == ["2"]


def test_a_swept_variable_can_win(tmp_path, capsys):
    def job(algorithm, times):
        axes = [{"size": size, "NCCL_ALGO": algorithm} for size in (1024, 2048)]
        return {"NCCL_ALGO": algorithm}, [
            result(axes=each, time_us=time) for each, time in zip(axes, times, strict=True)
        ]

    sweep = make_sweep(tmp_path, [job("Ring", [20, 30]), job("Tree", [10, 40])])[0].path.parent
    lines = report(capsys, sweep, "--best", "env.NCCL_ALGO").splitlines()
    assert sorted(line.split()[:2] for line in lines[3:5]) == [["1KiB", "Tree"], ["2KiB", "Ring"]]


def test_the_mean_speed_up_says_what_it_leaves_out(tmp_path, capsys):
    times = {("a", 1): 10, ("a", 2): 10, ("a", 3): 10, ("b", 1): 5, ("b", 2): 1.25, ("b", 3): None}
    results = [
        result(axes={"n": n, "variant": variant}, time_us=time, baseline="a", status="ok" if time else "wrong")
        for (variant, n), time in times.items()
    ]
    run = make_run(tmp_path, results).path
    for name in ("table", "md", "html"):
        assert "kernel: b is 4.00x over a, in 2 of 3 cases" in report(capsys, run, "--format", name)


SLEEPS = """
kind: python
call: time.sleep
args: [0.001]
work: {flops: 1e6, bytes: 1e6}
metrics: {gain: speedup - 1, twice: 2 * gain, lacking: power_w}
require: [speedup > 1000, gain > 999]
variants: {first: {}, second: {axes: {tile: [1, 2]}}}
"""


def test_speed_up_and_own_metrics_are_stored_and_can_be_required(measure, kernrig, capsys):
    peaks = ["measure.peak_tflops=1e-6", "measure.peak_gb_s=1000"]
    first, *others = measure(kernrig.write("a.yaml", SLEEPS), *peaks, code=1).results
    assert (first.status, first.metrics["speedup"]) == ("ok", 1)
    assert [each.status for each in others] == ["missed"] * 2 and "but speedup is" in others[0].reason
    for each in others:
        metrics = each.metrics
        assert metrics["speedup"] == first.metrics["time_us"] / metrics["time_us"]
        assert metrics["twice"] == 2 * (metrics["speedup"] - 1)
        assert metrics["roofline_pct"] == metrics["flops_pct"] == pytest.approx(1e8 / metrics["time_us"])
        assert {"above_peak_flops", "no_metric:lacking"} <= set(each.warning_codes)
    assert "twice" in capsys.readouterr().out
    assert "flops_pct" not in measure("a.yaml", code=1).results[0].metrics


def test_an_axis_called_speedup_stays_the_users(measure, kernrig):
    text = "{kind: python, call: time.time, axes: {speedup: 7}, require: [speedup == 7], variants: {a: {}, b: {}}}"
    assert runner.load(measure(kernrig.write("a.yaml", text)))["speedup"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("require: [speedup > 1]", "at least two `variants`"),
        ("metrics: {time_us: 1}", "is a name already"),
        ("metrics: {a: 1 / time_ms}", "Did you mean 'time_us'"),
    ],
)
def test_a_metric_that_could_never_be_had_is_refused(kernrig, keys, message):
    with pytest.raises(ConfigError, match=message):
        plan(kernrig.write("a.yaml", f"{{kind: python, call: time.time, {keys}}}"))


@pytest.mark.parametrize(
    ("name", "dtype", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989.5),
        ("NVIDIA H100 PCIe", "float8_e4m3fn", 1513),
        ("NVIDIA A100-SXM4-40GB", "tf32", 156),
        ("NVIDIA L40S", "float16", 362.05),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "float16", None),
        ("NVIDIA A10G", "float16", None),
        ("NVIDIA RTX A4000", "float16", None),
        ("Tesla T4", "bfloat16", None),
        ("NVIDIA B200", "int32", None),
    ],
)
def test_a_peak_is_given_only_for_that_very_device(name, dtype, peak):
    assert peak_tflops(name, dtype) == peak


def test_a_winners_speed_up_is_over_the_baselines_best(tmp_path, capsys):
    times = {("a", 1): 10, ("a", 2): 80, ("b", 1): 40, ("b", 2): 20}
    results = [
        result(axes={"block": block, "variant": name}, time_us=time, baseline="a")
        for (name, block), time in times.items()
    ]
    assert "b is 2 times slower than a" in report(capsys, make_run(tmp_path, results).path, "--best", "block")
