"""A series as an MLflow run: its name, params, tags, metrics and artifacts."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from runner.config.stored import as_yaml
from runner.redaction import redact
from runner.results.flat import as_text, flatten
from runner.results.folder import Run
from runner.results.records import Result
from runner.results.series import Series, fixed_labels
from runner.tracking.entry import DIGEST_TAG, RUN_TAG, SERIES_TAG, STATUS_TAG, Entry

RATES = ("busbw_gb_s", "algbw_gb_s", "bandwidth_gb_s", "bandwidth_pct", "tflops", "items_per_s")
_SETTINGS = ("measure", "timeout", "threads", "counters", "trace", "env")
_MAX_KEY, _MAX_VALUE = 240, 5000


def _hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:24]


def _results(series: Series) -> list[Result]:
    return [result for point in series.points for result in sorted(point.rounds, key=lambda result: result.round)]


def series_id(run: Run, series: Series) -> str:
    return _hash((run.id, series.name, series.host, series.device))


def digest(series: Series) -> str:
    """Changes when the results do, so that a stale copy can be told from a current one."""
    return _hash(result.model_dump_json() for result in _results(series))


def safe_key(name: str) -> str:
    """MLflow refuses a whole batch for one bad key. A name that has to change gets a suffix, to stay distinct."""
    key = re.sub(r"[^\w.\-: ]", "_", name)[:_MAX_KEY]
    return (
        name
        if key == name and name.strip(".") and not name.startswith("..")
        else f"{key.strip('.')}_{_hash([name])[:4]}"
    )


def _safe(pairs: dict[str, str]) -> dict[str, str]:
    return {safe_key(name): value.replace("\0", "\\0")[:_MAX_VALUE] for name, value in pairs.items()}


def _statuses(series: Series) -> tuple[str, str]:
    """MLflow's, and our own."""
    if failure := next((result for result in _results(series) if result.failed), None):
        return "FAILED", failure.status
    if not series.complete:
        return "KILLED", "interrupted"
    return "FINISHED", "ok" if any(result.status == "ok" for result in series.results) else "skipped"


def _benchmark(run: Run, result: Result) -> dict[str, Any]:
    benchmark: dict[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    return benchmark.get("variants", {}).get(str(result.axes.get("variant"))) or benchmark


def _params(run: Run, series: Series) -> dict[str, str]:
    first, config = series.points[0].result, run.info.config
    benchmark = _benchmark(run, first)
    settings = {name: benchmark[name] for name in _SETTINGS if name in benchmark}
    settings |= {name: config[name] for name in ("rounds", "seed", "parallel") if name in config}
    settings["env"] = {name: value for name, value in settings.get("env", {}).items() if not isinstance(value, list)}
    params = flatten(redact(settings))
    for name in ("timer", "cache", "placement"):  # what `auto` turned into
        if used := sorted({as_text(result.method[name]) for result in series.results if name in result.method}):
            params[f"method.{name}"] = ", ".join(used)
    identity = {"bench": first.bench, "kind": first.kind, "device": series.device}
    params |= {"host": series.host} | ({"x": first.x} if first.x else {})
    axes = {name: as_text(value) for name, value in run.info.swept.items() if name not in (*first.axes, "bench")}
    axes |= fixed_labels(first)
    return params | {f"axis.{name}" if name in identity else name: label for name, label in axes.items()} | identity


def _note(run: Run, series: Series) -> str:
    """MLflow renders this as Markdown, and an indented block keeps the users' words as they are."""
    lines = [_benchmark(run, series.points[0].result).get("description", "")]
    troubled = [point.result for point in series.points if point.result.status != "ok"]
    lines += [f"{result.case}: {result.status}: {(result.reason or '')[:400]}" for result in troubled[:10]]
    return "\n".join(f"    {line}" for line in "\n".join(filter(None, lines)).splitlines())


def _tags(run: Run, series: Series, status: str) -> dict[str, str]:
    config, environment = run.info.config, run.info.environment
    model = next(
        (
            device.get("name")
            for device in environment.get("devices") or []
            if (device.get("host"), device.get("device")) == (series.host, series.device)
        ),
        None,
    )
    own = {
        RUN_TAG: run.id,
        STATUS_TAG: status,
        SERIES_TAG: series_id(run, series),
        DIGEST_TAG: digest(series),
        "kernrig.sweep": run.id.partition("/")[0] if "/" in run.id else None,
        "kernrig.profile": config.get("profile", {}).get("mode", "none"),
        "kernrig.cupti": "on" if any(result.method.get("cupti") for result in series.results) else "off",
        "kernrig.device_name": model,
        "kernrig.git_dirty": environment.get("git_dirty"),
        "mlflow.source.git.commit": environment.get("git_commit"),
        "mlflow.source.name": "kernrig",
        "mlflow.note.content": _note(run, series) or None,
    }
    users = flatten(redact({"tags": config.get("tags", {})})["tags"])
    return users | {name: as_text(value) for name, value in own.items() if value is not None}


def _metrics(series: Series) -> list[tuple[str, float, int]]:
    metrics = [
        (name, float(value), int(point.step))
        for point in series.points
        if abs(point.step) < 2**63  # a step is an int64
        for name, value in point.metrics.items()
    ]
    for name in ("time_us", *RATES):
        if values := [value for other, value, _ in metrics if other == name]:
            metrics.append((f"best.{name}", max(values) if name in RATES else min(values), 0))
    keys = {name: safe_key(name) for name in {metric[0] for metric in metrics}}
    return [(keys[name], value, step) for name, value, step in metrics]


def _traces(run: Run, series: Series) -> dict[str, str]:
    names: list[str] = []
    for result in series.results:
        names += [name for name in result.files if not name.startswith("logs/")]
        if result.trace:
            names += [*result.trace.files, *filter(None, [result.trace.merged])]
    paths = filter(None, map(run.file, names))
    return {path.relative_to(run.path.resolve()).as_posix(): str(path) for path in paths}


def _name(run: Run, series: Series) -> str:
    """A chart's legend shows only this, so it also tells devices, jobs and runs apart."""
    axes = series.points[0].result.axes
    swept = [f"{name}={as_text(value)}" for name, value in run.info.swept.items() if name not in (*axes, "bench")]
    host = [series.host] if len(run.info.environment.get("hosts") or []) > 1 else []
    return " ".join([series.name[:800], *swept, *host, series.device, f"#{run.id.rpartition('-')[2]}"])[:1000]


def config_text(run: Run) -> str:
    return as_yaml(redact(run.info.config))


def build_entry(run: Run, series: Series, config: str, plot: str | None) -> Entry:
    mlflow_status, status = _statuses(series)
    name = _name(run, series).replace("\0", "\\0")
    start_ms = int(run.info.started * 1000)
    texts = {"config.yaml": config, "results.jsonl": "".join(one.model_dump_json() + "\n" for one in _results(series))}
    return Entry(
        name=name,
        status=mlflow_status,
        start_ms=start_ms,
        end_ms=start_ms + int(1000 * sum(result.elapsed_s for result in series.results)),
        params=_safe(_params(run, series)),
        tags=_safe(_tags(run, series, status) | {"mlflow.runName": name}),
        metrics=_metrics(series),
        texts=texts | ({"plot.svg": plot} if plot else {}),
        files=_traces(run, series),
    )
