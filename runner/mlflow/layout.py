"""A series as an MLflow run: its params, tags and artifacts."""

import json
import textwrap
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.config.profile_mode import RECORDS_ENVIRONMENTS
from runner.config.stored import as_yaml
from runner.mlflow import naming
from runner.mlflow.entry import (
    DIGEST_TAG,
    LOGS_HINT,
    METHOD_PARAMS,
    NAME_TAG,
    NOTE_GIVEN_TAG,
    NOTE_TAG,
    ORDER_TAG,
    REASON_TAG,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    STATUS_TAG,
    Entry,
    Identity,
    note_line,
)
from runner.mlflow.figures import Figures
from runner.mlflow.keys import safe_pairs, short_hash
from runner.redaction import redact_text
from runner.results.folder import RESULTS_FILE, Run, is_json
from runner.results.records import Result, as_text, flatten
from runner.results.series import Series, fixed_labels, series_key
from runner.results.verdicts import worst_first

COMMIT_TAG = "mlflow.source.git.commit"
_SETTINGS = ("measure", "timeout", "threads", "counters", "trace", "env")
# These change only with other fields. Leaving them out keeps the digests of stored results that lack them.
_ADDED_LATER: dict[str, Any] = {
    "warning_codes": True,
    "baseline_case": True,
    "groups": True,
    "trace": {"collectives"},
    "ranks": {"__all__": {"numa_node"}},
}
_MAX_LOGS = 64
_MAX_LOG_BYTES = 1 << 20
_NOTED_CASES = 10
_NOTE_WIDTH = 60  # MLflow does not wrap a block, so on a laptop the end of a long line is out of view


def _results(series: Series) -> list[Result]:
    return [result for point in series.points for result in sorted(point.rounds, key=lambda result: result.round)]


def series_id(run: Run, series: Series) -> str:
    return short_hash((run.id, series.name, series.host, series.device))


def _digest(figures: Figures) -> str:
    """Changes when the results do, or their baseline's, so that a stale copy can be told from a current one."""
    results = _results(figures.series)
    ratios = [repr(figures.speedups)] if results[0].baseline_case else []
    return short_hash([*(result.model_dump_json(exclude=_ADDED_LATER) for result in results), *ratios])


@lru_cache(maxsize=1)
def _former_hosts(results_file: Path, size: int) -> dict[tuple[str, str], set[str]]:
    """By case and device. A result that has been replaced in its turn counts too, and only the file has those."""
    hosts = defaultdict(set)
    for line in results_file.read_bytes()[:size].split(b"\n"):
        if b'"replaces_host":"' in line and is_json(line):
            result = json.loads(line)
            hosts[result["case"], result["device"]].add(result["replaces_host"])
    return hosts


def _former_ids(run: Run, series: Series) -> list[str]:
    """A series' ids on the hosts from which `resume --failed` has taken all its results."""
    path = run.file(RESULTS_FILE)
    moves = _former_hosts(path, path.stat().st_size) if path else {}
    hosts = {host for one in series.results for host in moves.get((one.case, one.device), ())} - {series.host}
    if hosts and not series.complete:
        others = (result for result in run.results if result.host in hosts and result.device == series.device)
        hosts -= {result.host for result in others if series_key(result)[0] == series.name}
    return [series_id(run, replace(series, host=host)) for host in sorted(hosts)]


def identity_of(figures: Figures) -> Identity:
    run, series = figures.run, figures.series
    return Identity(series=series_id(run, series), former=_former_ids(run, series), digest=_digest(figures))


def first_failure(series: Series) -> Result | None:
    return next((result for result in _results(series) if result.failed), None)


def statuses(series: Series) -> tuple[str, str]:
    """MLflow's, and our own."""
    if failure := first_failure(series):
        return "FAILED", failure.status
    if not series.complete:
        return "KILLED", "interrupted"
    return "FINISHED", "ok" if any(result.status == "ok" for result in series.results) else "skipped"


def _benchmark(run: Run, result: Result) -> dict[str, Any]:
    benchmark: dict[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    return benchmark.get("variants", {}).get(str(result.axes.get("variant"))) or benchmark


def settings(run: Run, series: Series) -> dict[str, str]:
    """The params that say how it was measured."""
    config, benchmark = run.info.config, _benchmark(run, series.points[0].result)
    chosen = {name: benchmark[name] for name in _SETTINGS if name in benchmark}
    chosen |= {name: config[name] for name in ("rounds", "seed", "parallel") if name in config}
    chosen["env"] = {name: value for name, value in chosen.get("env", {}).items() if not isinstance(value, list)}
    params = flatten(chosen)
    if python := benchmark.get("runtime", {}).get("python"):
        params["runtime.python"] = python
    return params


def _params(run: Run, series: Series) -> dict[str, str]:
    first, params = series.points[0].result, settings(run, series)
    for name in METHOD_PARAMS:  # what `auto` turned into
        if used := sorted({as_text(result.method[name]) for result in series.results if name in result.method}):
            params[f"method.{name}"] = ", ".join(used)
    identity = {"bench": first.bench, "kind": first.kind, "device": series.device}
    params |= {"host": series.host} | ({"x": first.x} if first.x else {})
    axes = {name: as_text(value) for name, value in run.info.swept.items() if name not in (*first.axes, "bench")}
    axes |= fixed_labels(first)
    return params | {f"axis.{name}" if name in identity else name: label for name, label in axes.items()} | identity


def _logs(run: Run, series: Series) -> dict[str, str]:
    """The end of each rank's log of the cases that failed, the culprits' first. A store may be shared: no secrets."""
    names = []
    for result in _results(series):
        if result.failed:
            blamed = tuple(f".rank{rank}.log" for rank in result.culprits)
            logs = [name for name in result.files if name.startswith("logs/")]
            names += sorted(logs, key=lambda name: not name.endswith(blamed))
    texts = {}
    for path in filter(None, map(run.file, names[:_MAX_LOGS])):
        with path.open("rb") as log:
            if skipped := log.seek(max(0, path.stat().st_size - _MAX_LOG_BYTES)):
                skipped += len(log.readline(_MAX_LOG_BYTES // 2))  # half a line could hold half a secret
            cut = f"[The first {skipped:,} bytes are only in the run's folder.]\n" if skipped else ""
            texts[f"logs/{path.name}"] = cut + redact_text(log.read().decode(errors="replace"))
    return texts


def _description(run: Run, series: Series) -> str:
    return str(_benchmark(run, series.points[0].result).get("description", ""))


def _note(run: Run, series: Series, has_logs: bool) -> str:
    """MLflow renders this as Markdown, and an indented block keeps the users' words as they are."""
    troubled = [point.result for point in series.points if point.result.status != "ok"]
    troubled.sort(key=lambda result: not result.failed)
    lines = [note_line(one.case, one.status, one.reason) for one in troubled[:_NOTED_CASES]]
    lines.append(_description(run, series))
    wrap = textwrap.TextWrapper(_NOTE_WIDTH, break_long_words=False, break_on_hyphens=False).wrap
    block = "\n".join(f"    {part}" for line in "\n".join(lines).splitlines() for part in wrap(line))
    return LOGS_HINT + block if has_logs else block


def origin_tags(run: Run) -> dict[str, str]:
    """The tags that say what was measured and with what, the user's own first."""
    environment, sources = run.info.environment, run.info.sources
    own = {
        COMMIT_TAG: environment.get("git_commit"),
        "kernrig.git_dirty": environment.get("git_dirty"),
        **{f"version.{name}": version for name, version in environment.get("versions", {}).items()},
        "kernrig.code": short_hash(sorted(sources.values()))[:8] if sources else None,
    }
    users = flatten(run.info.config.get("tags", {}))
    return users | {name: as_text(value) for name, value in own.items() if value is not None}


def baseline_tag(series: Series) -> dict[str, str]:
    """Empty for a benchmark with no variants to compare."""
    baseline = series.points[0].result.baseline
    return {"kernrig.baseline": baseline} if baseline else {}


def view_tags(figures: Figures) -> dict[str, str]:
    """The tags that views sort by and show."""
    tags = {ORDER_TAG: naming.order(figures)} | figures.places() | baseline_tag(figures.series)
    if failure := first_failure(figures.series):
        tags[REASON_TAG] = " ".join((failure.reason or failure.status).split())[:400]
    return safe_pairs(tags)


def device_name(run: Run, series: Series) -> str | None:
    for device in run.info.environment.get("devices") or []:
        if (device.get("host"), device.get("device")) == (series.host, series.device):
            return device.get("name")
    return None


def _tags(figures: Figures, identity: Identity, name: str, has_logs: bool) -> dict[str, str]:
    run, series = figures.run, figures.series
    own = {
        STATUS_TAG: statuses(series)[1],
        "kernrig.sweep": run.id.partition("/")[0] if "/" in run.id else None,
        "kernrig.profile": run.info.config.get("profile", {}).get("mode", "none"),
        "kernrig.cupti": "on" if any(result.method.get("cupti") for result in series.results) else "off",
        "kernrig.device_name": device_name(run, series),
        "kernrig.verdict": next((each.verdict for each in worst_first(figures.verdicts.values())), None),
        "mlflow.source.name": "kernrig",
        NOTE_TAG: _note(run, series, has_logs) or None,
    }
    tags = safe_pairs(origin_tags(run) | {name: as_text(value) for name, value in own.items() if value is not None})
    exact = {
        RUN_TAG: run.id,
        SERIES_TAG: identity["series"],
        DIGEST_TAG: identity["digest"],
        NAME_TAG: name,
        RUN_NAME_TAG: name,
        NOTE_GIVEN_TAG: short_hash([tags.get(NOTE_TAG, "")]),
    }
    return tags | exact | view_tags(figures)


def _traces(run: Run, series: Series) -> dict[str, str]:
    names: list[str] = []
    is_private = run.info.config.get("profile", {}).get("mode") in RECORDS_ENVIRONMENTS
    for result in () if is_private else series.results:
        names += [name for name in result.files if not name.startswith("logs/")]
        if result.trace:
            names += [*result.trace.files, *filter(None, [result.trace.merged])]
    paths = filter(None, map(run.file, names))
    return {path.relative_to(run.path.resolve()).as_posix(): str(path) for path in paths}


def config_text(run: Run) -> str:
    return as_yaml(run.info.config)


def build_entry(figures: Figures, config: str, plot: str | None) -> Entry:
    run, series = figures.run, figures.series
    name, logs, start_ms = naming.plain_name(figures), _logs(run, series), int(run.info.started * 1000)
    texts = {"config.yaml": config, "results.jsonl": "".join(one.model_dump_json() + "\n" for one in _results(series))}
    identity = identity_of(figures)
    return Entry(
        identity=identity,
        name=name,
        description=_description(run, series),
        status=statuses(series)[0],
        start_ms=start_ms,
        end_ms=start_ms + int(1000 * sum(result.elapsed_s for result in series.results)),
        params=safe_pairs(_params(run, series)),
        tags=_tags(figures, identity, name, bool(logs)),
        metrics=figures.measured() + figures.for_views(),
        texts=texts | logs | ({"plot.svg": plot} if plot else {}),
        files=_traces(run, series),
    )
