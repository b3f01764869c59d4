"""Run folders with known figures, for the tests of everything that reads one."""

from runner.collectives import bandwidths
from runner.results.folder import open_run
from runner.results.records import RankResult, Result, case_name
from runner.results.writer import RunWriter, mark_latest, new_folder, write_sweep
from runner.units import format_size

SIZES = [1024 * 4**power for power in range(4)]


def result(bench="kernel", axes=None, time_us=10.0, metrics=None, **fields):
    axes = axes or {}
    labels = {name: format_size(value) if name == "size" else str(value) for name, value in axes.items()}
    fields = {"kind": "python", "host": "node1", "device": "cpu", "status": "ok", "labels": labels, **fields}
    if fields["status"] in ("ok", "missed") and time_us is not None:
        spread = {"time_min_us": time_us * 0.9, "time_p95_us": time_us * 1.25, "noise_pct": 2.0}
        metrics = {"time_us": time_us, **spread, **(metrics or {})}
    return Result(case=case_name(bench, labels), bench=bench, axes=axes, metrics=metrics or {}, **fields)


def all_reduce(world_size=2, sizes=SIZES, scale=1.0, **fields):
    """One series, whose time is `scale * (100 + size / 1000)` µs."""
    results = []
    for size in sizes:
        time_us = scale * (100 + size / 1000)
        algbw, busbw = bandwidths("all_reduce", size, world_size, time_us)
        ranks = [RankResult(rank=n, host="node1", device="cpu", time_us=time_us - n) for n in range(world_size)]
        common = {"kind": "collective", "x": "size", "series_length": len(sizes), "checked": True, "ranks": ranks}
        method = {"timer": "host", "cache": "warm", "batch": 1, "stop": "precision", "cupti": False}
        results.append(
            result(
                "all_reduce",
                {"world_size": world_size, "size": size, "dtype": "float32"},
                time_us,
                {"size_bytes": size, "algbw_gb_s": algbw, "busbw_gb_s": busbw},
                **{**common, "method": method, **fields},
            )
        )
    return results


def _write(path, run_id, results, status="finished", **info):
    writer = RunWriter.create(path, run_id, **info)
    for one in results:
        writer.append(one)
    writer.update(status=status)
    return open_run(path)


def make_run(output_dir, results, **info):
    folder = new_folder(output_dir)
    mark_latest(folder)
    return _write(folder, folder.name, results, **info)


def make_sweep(output_dir, jobs, paired=False):
    """`jobs` holds the swept settings and the results of each."""
    folder = new_folder(output_dir)
    mark_latest(folder)
    write_sweep(folder, [], paired)
    return [
        _write(folder / str(number), f"{folder.name}/{number}", results, swept=swept)
        for number, (swept, results) in enumerate(jobs)
    ]
