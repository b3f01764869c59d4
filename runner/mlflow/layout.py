"""A series as an MLflow run: its identity, status, params, tags and artifacts."""

import json
import textwrap
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.config.profile_mode import RECORDS_ENVIRONMENTS
from runner.config.stored import as_yaml
from runner.framing import decode_output
from runner.mlflow import names
from runner.mlflow.figures import Figures
from runner.mlflow.schema import (
    COMMIT_TAG,
    DIGEST_TAG,
    FIT_TAG,
    LOGS_HINT,
    METHOD_PARAMS,
    NAME_GIVEN_TAG,
    NOTE_GIVEN_TAG,
    NOTE_TAG,
    ORDER_TAG,
    PLOT_ARTIFACT,
    REASON_TAG,
    RESULTS_ARTIFACT,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    SOURCE_TAG,
    STATUS_TAG,
    WARNINGS_TAG,
    Entry,
    Identity,
    note_line,
    safe_pairs,
    short_hash,
)
from runner.results.credit import BEARING_ON_FIGURES, codes_with, warnings_with
from runner.results.folder import RESULTS_FILE, Run, is_json
from runner.results.records import Result, as_text, flatten
from runner.results.series import Series, fixed_labels, series_key
from runner.results.verdicts import worst_first

CODE_TAG = "kernrig.code"
DEVICE_NAME_TAG = "kernrig.device_name"
_SETTINGS = ("measure", "timeout", "threads", "counters", "trace", "env")
# These change only with other fields. Leaving them out keeps the digests of stored results that lack them.
_ADDED_LATER: dict[str, Any] = {
    "warning_codes": True,
    "accepted": True,
    "kernels": True,
    "checks": True,
    "baseline_case": True,
    "candidate": True,
    "part_of": True,
    "error_type": True,
    "wrong_values": True,
    "groups": True,
    "inputs": True,
    "breakdown": True,
    "findings": True,
    "profiled_kernels": True,
    "trace": {"collectives"},
    "ranks": {"__all__": {"numa_node"}},
}
_MAX_LOGS = 64
_MAX_LOG_BYTES = 1 << 20
_NOTED_CASES = 10
_NOTE_WIDTH = 60  # MLflow does not wrap a block, so on a laptop the end of a long line is out of view


def _results(series: Series) -> list[Result]:
    """A series' results in a fixed order: by step, and then by round."""
    return [result for point in series.points for result in sorted(point.rounds, key=lambda result: result.round)]


def series_id(run: Run, series: Series) -> str:
    """The id that a series keeps in MLflow when its results change."""
    return short_hash((run.id, series.name, series.host, series.device))


def _digest(figures: Figures) -> str:
    """A hash of the results and their speed-ups, which tells a stale copy from a current one."""
    results = _results(figures.series)
    ratios = [repr(figures.speedups)] if results[0].baseline_case else []
    return short_hash([*(result.model_dump_json(exclude=_ADDED_LATER) for result in results), *ratios])


@lru_cache(maxsize=1)
def _former_hosts(results_file: Path, size: int) -> dict[tuple[str, str], set[str]]:
    """The hosts that `resume` has moved cases from, by case and device.

    A result that has been replaced in its turn counts too, and only the file has those.
    """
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
    hosts: set[str] = set()
    for result in series.results:
        hosts.update(moves.get((result.case, result.device), ()))
    hosts.discard(series.host)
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
    """A series' status in MLflow's terms, and in kernrig's."""
    if failure := first_failure(series):
        return "FAILED", failure.status
    if not series.complete:
        return "KILLED", "interrupted"
    if any(result.status == "ok" for result in series.results):
        return "FINISHED", "ok"
    return "FINISHED", "skipped"


def _benchmark(run: Run, result: Result) -> dict[str, Any]:
    """The stored config of a result's variant, or else of its benchmark."""
    benchmark: dict[str, Any] = run.info.config.get("bench", {}).get(result.bench, {})
    return benchmark.get("variants", {}).get(str(result.axes.get("variant"))) or benchmark


def settings(run: Run, series: Series) -> dict[str, str]:
    """The params that say how a series was measured."""
    config = run.info.config
    benchmark = _benchmark(run, series.points[0].result)
    chosen = {name: benchmark[name] for name in _SETTINGS if name in benchmark}
    chosen |= {name: config[name] for name in ("rounds", "seed", "parallel") if name in config}
    chosen["env"] = {name: value for name, value in chosen.get("env", {}).items() if not isinstance(value, list)}
    params = flatten(chosen)
    if python := benchmark.get("runtime", {}).get("python"):
        params["runtime.python"] = python
    return params


def _params(run: Run, series: Series) -> dict[str, str]:
    first = series.points[0].result
    params = settings(run, series)
    for name in METHOD_PARAMS:  # what `auto` turned into
        if used := sorted({as_text(result.method[name]) for result in series.results if name in result.method}):
            params[f"method.{name}"] = ", ".join(used)
    params["host"] = series.host
    if first.x:
        params["x"] = first.x

    reserved = {"bench": first.bench, "kind": first.kind, "device": series.device}
    axes = {name: as_text(value) for name, value in run.info.swept.items() if name not in (*first.axes, "bench")}
    axes |= fixed_labels(first)
    for name, label in axes.items():
        params[f"axis.{name}" if name in reserved else name] = label
    return params | reserved


def _log_tail(path: Path) -> str:
    """The end of a log, without secrets, since a store may be shared."""
    with path.open("rb") as log:
        skipped = log.seek(max(0, path.stat().st_size - _MAX_LOG_BYTES))
        if not skipped:
            return decode_output(log.read())
        skipped += len(log.readline(_MAX_LOG_BYTES // 2))  # half a line could hold half a secret
        return f"[The first {skipped:,} bytes are only in the run's folder.]\n" + decode_output(log.read())


def _logs(run: Run, series: Series) -> dict[str, str]:
    """The ranks' logs of the cases that failed, by artifact name and with the culprits' first."""
    files = []
    for result in _results(series):
        if result.failed:
            blamed = tuple(f".rank{rank}.log" for rank in result.culprits)
            logs = [name for name in result.files if name.startswith("logs/")]
            files += sorted(logs, key=lambda name: not name.endswith(blamed))
    paths = [run.file(name) for name in files[:_MAX_LOGS]]
    return {f"logs/{path.name}": _log_tail(path) for path in paths if path}


def _description(run: Run, series: Series) -> str:
    return str(_benchmark(run, series.points[0].result).get("description", ""))


def _note(run: Run, series: Series, has_logs: bool) -> str:
    """The run's description: the cases that are not `ok`, the warnings on the others, and the benchmark's own.

    MLflow renders it as Markdown, and an indented block keeps the users' words as they are.
    """
    troubled = [point.result for point in series.points if point.result.status != "ok"]
    troubled.sort(key=lambda result: not result.failed)
    lines = [note_line(result.case, result.status, result.reason) for result in troubled[:_NOTED_CASES]]
    warned = [
        note_line(point.result.case, "warning", text)
        for point in series.points
        if point.result.status == "ok"
        for text in warnings_with(point.rounds, BEARING_ON_FIGURES).values()
    ]
    lines += [*warned[:_NOTED_CASES], _description(run, series)]
    wrapped = []
    for line in "\n".join(lines).splitlines():
        wrapped += textwrap.wrap(line, _NOTE_WIDTH, break_long_words=False, break_on_hyphens=False)
    block = "\n".join(f"    {line}" for line in wrapped)
    return LOGS_HINT + block if has_logs else block


def origin_tags(run: Run) -> dict[str, str]:
    """The tags that say what was measured and with what, the user's own first."""
    environment, sources = run.info.environment, run.info.sources
    own = {
        COMMIT_TAG: environment.get("git_commit"),
        "kernrig.git_dirty": environment.get("git_dirty"),
        **{f"version.{name}": version for name, version in environment.get("versions", {}).items()},
        CODE_TAG: short_hash(sorted(sources.values()))[:8] if sources else None,
    }
    users = flatten(run.info.config.get("tags", {}))
    return users | {name: as_text(value) for name, value in own.items() if value is not None}


def baseline_tag(series: Series) -> dict[str, str]:
    """The tag that names the baseline, if the benchmark has variants to compare."""
    baseline = series.points[0].result.baseline
    return {"kernrig.baseline": baseline} if baseline else {}


def view_tags(figures: Figures) -> dict[str, str]:
    """The tags that views sort by and show."""
    tags = {ORDER_TAG: names.order(figures)} | figures.location_tags() | baseline_tag(figures.series)
    if failure := first_failure(figures.series):
        tags[REASON_TAG] = " ".join((failure.reason or failure.status).split())[:400]
    if codes := codes_with(figures.series.results):
        tags[WARNINGS_TAG] = ", ".join(codes)
    if figures.fit:
        tags[FIT_TAG] = " ".join(figures.fit.lines())
    return safe_pairs(tags)


def device_name(run: Run, series: Series) -> str | None:
    for device in run.info.environment.get("devices") or []:
        if (device.get("host"), device.get("device")) == (series.host, series.device):
            return device.get("name")
    return None


def _tags(figures: Figures, identity: Identity, name: str, has_logs: bool) -> dict[str, str]:
    run, series = figures.run, figures.series
    configured_mode = run.info.config.get("profile", {}).get("mode")  # an import has none
    verdicts = worst_first(figures.verdicts.values())
    own = {
        STATUS_TAG: statuses(series)[1],
        "kernrig.sweep": run.id.partition("/")[0] if "/" in run.id else None,
        "kernrig.profile": configured_mode or figures.first.method.get("profile", "none"),
        "kernrig.cupti": "on" if any(result.method.get("cupti") for result in series.results) else "off",
        DEVICE_NAME_TAG: device_name(run, series),
        "kernrig.verdict": verdicts[0].verdict if verdicts else None,
        SOURCE_TAG: "kernrig",
        NOTE_TAG: _note(run, series, has_logs) or None,
    }
    tags = safe_pairs(origin_tags(run) | {name: as_text(value) for name, value in own.items() if value is not None})
    exact = {  # these are compared later, and so must be neither redacted nor cut
        RUN_TAG: run.id,
        SERIES_TAG: identity["series"],
        DIGEST_TAG: identity["digest"],
        NAME_GIVEN_TAG: name,
        RUN_NAME_TAG: name,
        NOTE_GIVEN_TAG: short_hash([tags.get(NOTE_TAG, "")]),
    }
    return tags | exact | view_tags(figures)


def _traces(run: Run, series: Series) -> dict[str, str]:
    """The paths of the profilers' files, by artifact name. Those that record the environment are left out."""
    if run.info.config.get("profile", {}).get("mode") in RECORDS_ENVIRONMENTS:
        return {}
    files = []
    for result in series.results:
        files += [name for name in result.files if not name.startswith("logs/")]
        if result.trace:
            files += result.trace.files
            if result.trace.merged:
                files.append(result.trace.merged)
    paths = [run.file(name) for name in files]
    return {path.relative_to(run.path.resolve()).as_posix(): str(path) for path in paths if path}


def config_text(run: Run) -> str:
    return as_yaml(run.info.config)


def build_entry(figures: Figures, config: str, plot: str | None) -> Entry:
    """Put together all that is logged for a series. `config` is its run's, as YAML, and `plot` is an SVG."""
    run, series = figures.run, figures.series
    identity = identity_of(figures)
    name = names.plain_name(figures)
    start_ms = int(run.info.started * 1000)
    logs = _logs(run, series)
    results = "".join(result.model_dump_json() + "\n" for result in _results(series))
    texts = {"config.yaml": config, RESULTS_ARTIFACT: results, **logs}
    if plot:
        texts[PLOT_ARTIFACT] = plot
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
        texts=texts,
        files=_traces(run, series),
    )
