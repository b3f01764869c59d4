"""A series as an MLflow run: its identity, status, params, tags and artifacts."""

import json
import textwrap
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.config.profile_mode import RECORDS_ENVIRONMENTS
from runner.config.stored import as_yaml
from runner.framing import decode_output
from runner.mlflow import names
from runner.mlflow.curves import has_several_hosts
from runner.mlflow.figures import Figures
from runner.mlflow.schema import (
    AB_TAG,
    CAVEATS_TAG,
    CODE_TAG,
    COMMIT_TAG,
    CONFIG_ARTIFACT,
    DEVICE_NAME_TAG,
    DIGEST_TAG,
    DIRTY_TAG,
    FIT_TAG,
    LOGS_HINT,
    METHOD_PARAMS,
    NAME_GIVEN_TAG,
    NOTE_GIVEN_TAG,
    NOTE_TAG,
    ORDER_TAG,
    PLOT_ARTIFACT,
    PREDICTION_TAG,
    REASON_TAG,
    RESULTS_ARTIFACT,
    RUN_NAME_TAG,
    RUN_TAG,
    SERIES_TAG,
    SHOWN_TAG,
    SOURCE_TAG,
    STATUS_TAG,
    SWEEP_TAG,
    VERDICT_TAG,
    WARNINGS_TAG,
    WORST_CASE_TAG,
    Entry,
    Identity,
    log_artifact_name,
    note_line,
    safe_pairs,
    short_hash,
)
from runner.report.verdicts import describe
from runner.results.credit import BEARING_ON_FIGURES, codes_with, warnings_with
from runner.results.folder import RESULTS_FILE, VERDICTS_FILE, Run, is_json
from runner.results.records import Result, as_lines, as_text, device_models, flatten
from runner.results.series import Series, fixed_labels, series_key
from runner.results.verdicts import as_json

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


def series_id(figures: Figures, host: str | None = None) -> str:
    """The id that a series keeps in MLflow when its results change, or the one that it had on another `host`."""
    series = figures.series
    if figures.joined:
        return short_hash(
            [figures.run.id, *figures.curve_key, *([host or series.host] if has_several_hosts(figures.run) else [])]
        )
    return short_hash((figures.run.id, series.name, host or series.host, series.device))


def _digest(figures: Figures) -> str:
    """A hash of the results and their speed-ups, which tells a stale copy from a current one."""
    results = _results(figures.series)
    ratios = [repr(figures.speedups)] if results[0].baseline_case else []
    lack = ["lacks jobs"] if figures.lacks_jobs else []
    return short_hash([*(result.model_dump_json(exclude=_ADDED_LATER) for result in results), *ratios, *lack])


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


def _hosts_left(run: Run, series: Series) -> set[str]:
    """The hosts from which `resume --failed` has taken all of a series' results."""
    path = run.file(RESULTS_FILE)
    moves = _former_hosts(path, path.stat().st_size) if path else {}
    hosts: set[str] = set()
    for result in series.results:
        hosts.update(moves.get((result.case, result.device), ()))
    hosts.discard(series.host)
    if hosts and not series.complete:
        others = (result for result in run.results if result.host in hosts and result.device == series.device)
        hosts -= {result.host for result in others if series_key(result)[0] == series.name}
    return hosts


def identity_of(figures: Figures) -> Identity:
    own = series_id(figures)
    hosts = sorted({host for part in figures.parts for host in _hosts_left(part.run, part.series)})
    former = [other for host in hosts if (other := series_id(figures, host)) != own]
    return Identity(series=own, former=former, digest=_digest(figures))


def first_failure(series: Series) -> Result | None:
    return next((result for result in _results(series) if result.failed), None)


def statuses(figures: Figures) -> tuple[str, str]:
    """A series' status in MLflow's terms, and in kernrig's. Only FINISHED gets a green tick there."""
    if failure := first_failure(figures.series):
        return "FAILED", failure.status
    if figures.outcome and figures.outcome.worst.fails:
        return "FAILED", figures.outcome.worst.verdict
    if not figures.is_complete:
        return "KILLED", "interrupted"
    if any(result.status == "ok" for result in figures.series.results):
        return "FINISHED", "ok"
    return "KILLED", "skipped"


def settings(figures: Figures) -> dict[str, str]:
    """The params that say how a series was measured."""
    config, benchmark = figures.run.info.config, figures.benchmark
    chosen = {name: benchmark[name] for name in _SETTINGS if name in benchmark}
    chosen |= {name: config[name] for name in ("rounds", "seed", "parallel") if name in config}
    chosen["env"] = {name: value for name, value in chosen.get("env", {}).items() if not isinstance(value, list)}
    params = flatten(chosen)
    if python := benchmark.get("runtime", {}).get("python"):
        params["runtime.python"] = python
    return params


def _params(figures: Figures) -> dict[str, str]:
    run, series, first = figures.run, figures.series, figures.first
    params = settings(figures)
    for name in METHOD_PARAMS:  # what `auto` turned into
        if used := sorted({as_text(result.method[name]) for result in series.results if name in result.method}):
            params[f"method.{name}"] = ", ".join(used)
    params["host"] = ", ".join(dict.fromkeys(part.series.host for part in figures.parts))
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


def _logs(figures: Figures) -> dict[str, str]:
    """The ranks' logs of the cases that failed, by artifact name and with the culprits' first."""
    paths: list[Path | None] = []
    for part in figures.parts:
        for result in _results(part.series):
            if result.failed:
                blamed = tuple(f".rank{rank}.log" for rank in result.culprits)
                logs = [name for name in result.files if name.startswith("logs/")]
                paths += map(part.run.file, sorted(logs, key=lambda name: not name.endswith(blamed)))
    return {log_artifact_name(f"logs/{path.name}"): _log_tail(path) for path in paths[:_MAX_LOGS] if path}


def _description(figures: Figures) -> str:
    return str(figures.benchmark.get("description", ""))


def _note(figures: Figures, has_logs: bool) -> str:
    """The run's description: any verdict, the cases that are not `ok`, warnings on the rest, and the benchmark's own.

    MLflow renders it as Markdown, and an indented block keeps the users' words as they are.
    """
    series = figures.series
    troubled = [point.result for point in series.points if point.result.status != "ok"]
    troubled.sort(key=lambda result: not result.failed)
    lines = [note_line(result.case, result.status, result.reason) for result in troubled[:_NOTED_CASES]]
    if worst := figures.outcome and figures.outcome.worst:
        lines.insert(0, note_line(worst.case, worst.verdict, describe(worst)))
    warned = [
        note_line(point.result.case, "warning", text)
        for point in series.points
        if point.result.status == "ok"
        for text in warnings_with(point.rounds, BEARING_ON_FIGURES).values()
    ]
    lines += [*warned[:_NOTED_CASES], _description(figures)]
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
        DIRTY_TAG: environment.get("git_dirty"),
        **{f"version.{name}": version for name, version in environment.get("versions", {}).items()},
        CODE_TAG: short_hash(sorted(sources.values()))[:8] if sources else None,
    }
    users = flatten(run.info.config.get("tags", {}))
    return users | {name: as_text(value) for name, value in own.items() if value is not None}


def baseline_tag(series: Series) -> dict[str, str]:
    """The tag that names the baseline, if the benchmark has variants to compare."""
    baseline = series.points[0].result.baseline
    return {"kernrig.baseline": baseline} if baseline else {}


def _reason(figures: Figures) -> str | None:
    """Why a series has no green tick, or the remarks on its verdict."""
    if failure := first_failure(figures.series):
        return failure.reason or failure.status
    if figures.outcome:
        return figures.outcome.worst.reason
    return figures.first.reason if statuses(figures)[1] == "skipped" else None


def view_tags(figures: Figures) -> dict[str, str]:
    """The tags that views sort by and show."""
    outcome = figures.outcome
    optional = {
        REASON_TAG: " ".join((_reason(figures) or "").split())[:400],
        WARNINGS_TAG: ", ".join(codes_with(figures.series.results)),
        CAVEATS_TAG: "; ".join(figures.caveats()),
        FIT_TAG: figures.fit and " ".join(figures.fit.lines()),
        PREDICTION_TAG: figures.prediction,
        VERDICT_TAG: outcome and outcome.worst.verdict,
        WORST_CASE_TAG: outcome and outcome.at,
        AB_TAG: outcome and outcome.of_command,
    }
    tags = {ORDER_TAG: names.order(figures)} | figures.location_tags() | baseline_tag(figures.series)
    tags = safe_pairs(tags | {name: value for name, value in optional.items() if value})
    return tags | {SHOWN_TAG: short_hash([repr(tags), *(name for name, _, _ in figures.for_views())])}


def device_name(run: Run, series: Series) -> str | None:
    return device_models(run.info.environment).get((series.host, series.device))


def _tags(figures: Figures, identity: Identity, name: str, has_logs: bool) -> dict[str, str]:
    run, series = figures.run, figures.series
    configured_mode = run.info.config.get("profile", {}).get("mode")  # an import has none
    own = {
        STATUS_TAG: statuses(figures)[1],
        SWEEP_TAG: run.folder_id if figures.parts[0].run.is_job else None,
        "kernrig.profile": configured_mode or figures.first.method.get("profile", "none"),
        "kernrig.cupti": "on" if any(result.method.get("cupti") for result in series.results) else "off",
        DEVICE_NAME_TAG: device_name(run, series),
        "kernrig.side": run.info.side,
        SOURCE_TAG: "kernrig",
        NOTE_TAG: _note(figures, has_logs) or None,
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
    """Put together all that is logged for a series. `config` is YAML, and `plot` is an SVG."""
    run, series = figures.run, figures.series
    identity = identity_of(figures)
    name = names.plain_name(figures)
    start_ms = int(run.info.started * 1000)
    logs = _logs(figures)
    texts = {CONFIG_ARTIFACT: config, RESULTS_ARTIFACT: as_lines(_results(series)), **logs}
    if plot:
        texts[PLOT_ARTIFACT] = plot
    if run.verdicts is not None:
        texts[VERDICTS_FILE] = as_json(run.verdicts)
    return Entry(
        identity=identity,
        name=name,
        description=_description(figures),
        status=statuses(figures)[0],
        start_ms=start_ms,
        end_ms=start_ms + int(1000 * sum(result.elapsed_s for result in series.results)),
        params=safe_pairs(_params(figures)),
        tags=_tags(figures, identity, name, bool(logs)),
        metrics=figures.measured() + figures.for_views(),
        texts=texts,
        files={name: path for part in figures.parts for name, path in _traces(part.run, part.series).items()},
    )
