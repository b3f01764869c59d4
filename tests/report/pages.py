"""Pages of every kind from made-up figures, and what a reader sees of one."""

import re
from datetime import UTC, datetime, timedelta
from html import unescape
from itertools import combinations

from runner.report.formats import Compared, render
from runner.report.history import render_page
from runner.results.records import BreakdownRow, ErrorMap, Leader, Suspect, WrongValues
from runner.results.verdicts import Verdict
from runner.stats.ancestry import Ancestry
from runner.stats.history import Sighting, _Chain, _Follower
from tests.folders import all_reduce, make_run, make_sweep, result

SHORT_NAMES = ("torch", "mine", "tiled")
LONG_NAMES = (
    "flash_attention_v3_warp_specialized_pingpong_tma_multicast_cluster_2x1_stages_4x",
    "/home/someone/work/kernels/attention/experiments/2026/MMW_WIDE_NAME/softmaxwithoutanybreakatallinitsname.py",
    "cutlass::gemm::kernel::GemmUniversal<cute::tuple<int,int,int,int>,CollectiveMma<MainloopSm90TmaGmma<7>>>",
)
TUNED = {"bench": {"kernel": {"check": {"expect": {"result": "x"}}}}}


def text_of(page):
    """The words of a page, without its style and its tooltips."""
    return " ".join(unescape(re.sub(r"<style>.*?</style>|<title>.*?</title>|<[^>]*>", " ", page, flags=re.S)).split())


def page_of(folder, results, **info):
    return render([make_run(folder, results, **info)], "html")


def _variants(names, sizes=(256, 1024, 4096), bench="kernel", more=lambda n, time_us: {}, **fields):
    return [
        result(bench, {"variant": name, "n": n}, time_us, more(n, time_us), x="n", baseline=names[0], **fields)
        for name, factor in zip(names, (1, 78.125, 0.6), strict=True)
        for n in sizes
        for time_us in [factor * n / 10]
    ]


def _rates(n, time_us):
    tflops, gb_s = n**2 / time_us / 1e3, 40 * n / time_us
    shares = {"flops_pct": tflops, "bandwidth_pct": gb_s / 10, "roofline_pct": max(tflops, gb_s / 10)}
    return {"tflops": tflops, "bandwidth_gb_s": gb_s, "items_per_s": 1e9 * n / time_us, **shares}


def _grid(folder, names, columns):
    warned = {"warnings": ["the GPU was throttled"], "warning_codes": ["throttled"]}
    results = [
        result(axes={"layout": f"{name}{copy}", "block": 32 * block}, time_us=10.0 * block + copy, checked=True)
        for name in names
        for copy in range(columns // 3 + 1)
        for block in range(1, columns + 1)
    ]
    return page_of(folder, [*results[:-1], results[-1].model_copy(update=warned)], config=TUNED)


def _named_grid(folder, names):
    results = [
        result(axes={names[0]: first, names[2]: second}, time_us=10.0 + len(first) * len(second), checked=True)
        for first in names
        for second in names
    ]
    return page_of(folder, results, config=TUNED)


def _pairs(folder, names, count):
    hosts = [f"{names[0][:40]}{number}" for number in range(count)]
    results = [
        result("links", {"pair": "+".join(pair)}, 1e3 / rate, rates, method={"pairs": "hosts"})
        for pair in combinations(hosts, 2)
        for rate in [2.5 if hosts[1] in pair else 45.0]
        for rates in [{"forward_gb_s": rate, "backward_gb_s": 1.1 * rate}]
    ]
    return page_of(folder, results, suspects=[Suspect(host=hosts[1], reason="its link is slow")])


def _ranking(folder, names):
    results = [
        one.model_copy(update={"candidate": one.axes["variant"] != names[0]}) for one in _variants(names, checked=True)
    ]
    figures = {"speedup": 1.66, "low": 1.6, "high": 1.7, "verdict": "faster", "spread": 1.02}
    return page_of(folder, results, leaders=[Leader(bench="kernel", variant=names[2], rounds=8, **figures)])


def _capture(folder, names):
    parts = [
        result(bench, {"variant": name, "calls": 2}, time_us, part_of="model", checked=True, **pairing)
        for bench in (f"{names[1]}_mm", "add")
        for name, time_us in zip(names, (100, 7812.5, 60), strict=True)
        for pairing in [{"baseline": names[0], "baseline_case": f"{bench}[variant={names[0]},calls=2]"}]
    ]
    return page_of(folder, [result("model", time_us=450), *parts])


def _wrong(folder, names):
    grid = ErrorMap(dims=[0, 1], sides=(64, 64), cell=(1, 1), rows=["0" * 64] * 48 + ["0" * 48 + "1234" * 4] * 16)
    values = WrongValues(output=names[0], shape=[64, 64], count=256, map=grid, not_saved="there is no room")
    wrong = result(names[0], {"variant": names[2]}, status="wrong", reason=f"{names[1]} differs", wrong_values=values)
    return page_of(folder, [result(names[0], {"variant": names[0]}), wrong])


def _compared(folder, names):
    runs = [make_run(folder, _variants(names, sizes=[256])) for _ in "AB"]
    verdicts = [
        Verdict(f"kernel[variant={name}]", "cpu", word, ratio, 0.9 * ratio, 1.1 * ratio, None, 10, 10 * ratio, 8)
        for name, word, ratio in zip(names, ("slower", "faster", "inconclusive"), (78.125, 0.0128, 1.02), strict=True)
    ]
    return render(runs, "html", Compared(verdicts, [f"{names[1]}: 1 -> 2"], ()))


def trend_of(times_us, case="kernel", dirty=(), ancestors=(), **fields):
    """A line with a commit and a run for each time. A run with no time has failed."""
    commits = [f"{number:07d}".ljust(40, "f") for number in range(len(ancestors) + len(times_us))]
    runs = [
        Sighting(
            f"run-{number}",
            commit,
            (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=7 * number)).isoformat(),
            time_us or 0,
            dirty=number in dirty,
            subject=f"Change number {number}",
            failure=None if time_us else "error: it broke",
        )._replace(**fields)
        for number, (commit, time_us) in enumerate(zip(commits, [*ancestors, *times_us], strict=True))
    ]
    parents = {commit: commits[max(number - 1, 0) : number] for number, commit in enumerate(commits)}
    follower = _Follower(case, "cpu", "", 0.03, Ancestry(dict.fromkeys(commits, ""), parents))
    return follower.trend(_Chain(runs[: len(ancestors)], runs[len(ancestors) :]), None)


def _history(names):
    lines = [
        trend_of([10] * 60 + [None] + [20] * 60, names[0], subject=names[1]),
        trend_of([10] * 5 + [None, None], names[1]),
        trend_of([20] * 4, names[2], ancestors=[10] * 12, dirty=[15]),
        trend_of([10], "alone"),
    ]
    return render_page(lines)


def pages(folder, names):
    """A page of each kind, by its name."""
    breakdown = [
        BreakdownRow(name=name, kind="function", calls=2, self_us=5, file=names[1], line=3, caller=names[0])
        for name in names
    ]
    jobs = [({"env.FLAGS": name}, [result(names[0], {names[2]: n}, n, x=names[2]) for n in (1, 8)]) for name in names]
    return {
        "plain": page_of(folder, _variants(names, sizes=[256])),
        "roofline": page_of(folder, _variants(names, more=_rates)),
        "sweep": render(make_sweep(folder, jobs), "html"),
        "grid": _grid(folder, names, 3),
        "wide_grid": _grid(folder, names, 16),
        "named_grid": _named_grid(folder, names),
        "collective": page_of(folder, all_reduce(8, [1024 * 4**power for power in range(9)])),
        "pairs": _pairs(folder, names, 4),
        "more_pairs": _pairs(folder, names, 16),
        "many_pairs": _pairs(folder, names, 17),
        "ranking": _ranking(folder, names),
        "capture": _capture(folder, names),
        "explain": page_of(folder, _variants(names, sizes=[256], breakdown=breakdown)),
        "wrong": _wrong(folder, names),
        "compare": _compared(folder, names),
        "history": _history(names),
    }
