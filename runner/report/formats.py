"""Choose a report's format by its name or by a file's ending, render it and write it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ConfigError, suggest
from runner.report.outcome import failures_of_compare
from runner.report.verdicts import verdicts_in
from runner.results.folder import (
    RANKING_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    RUN_FILE,
    SWEEP_FILE,
    VERDICTS_FILE,
    Run,
    open_runs,
    open_sweep,
)
from runner.results.profile_changes import ProfileChange
from runner.results.verdicts import Verdict, as_json
from runner.results.writer import write_atomically

FORMATS = ("table", "md", "csv", "html", "junit", "nvbench", "bencher", "github", "ranking")
_BY_SUFFIX = {
    "": "table",
    ".txt": "table",
    ".md": "md",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".xml": "junit",
}


@dataclass(frozen=True)
class Compared:
    """The outcome of `compare`, which no run folder holds."""

    verdicts: list[Verdict]
    differences: list[str]
    fail_on: Sequence[str]
    profiles: list[ProfileChange] | None = None  # in place of verdicts
    exit_code: int = 0

    @property
    def failures(self) -> list[str]:
        return failures_of_compare(self.exit_code, self.verdicts, self.fail_on)


def format_of(path: Path, json_is: str) -> str:
    """The format that a file's ending stands for. Several are JSON, so `json_is` says which is meant."""
    endings = {**_BY_SUFFIX, ".json": json_is}
    if path.suffix.lower() not in endings:
        raise ConfigError(f"the name {path.name} tells no format. End it in one of {', '.join(filter(None, endings))}")
    return endings[path.suffix.lower()]


def _render_profiles(runs: list[Run], name: str, changes: list[ProfileChange], compared: Compared) -> str:
    """Render what differs between two profiled runs, in one of `compare`'s formats."""
    from runner.report import console, exports, html, markdown, profile_changes

    differences = compared.differences
    tables, headline = profile_changes.change_tables(changes), profile_changes.headline(changes)
    match name:
        case "table":
            return console.render_changes(tables, differences)
        case "md":
            return markdown.render_changes(headline, tables, differences)
        case "csv":
            return exports.as_csv(profile_changes.CSV_COLUMNS, list(profile_changes.change_rows(changes)))
        case "html":
            explained = profile_changes.change_tables(changes, explained=None)
            return html.render_page(runs, None, None, html.Changes(headline, explained, differences, compared.failures))
        case "junit":
            return exports.render_skipped((table.name, console.render_changes([table], [])) for table in tables)
    return profile_changes.changes_json(changes, differences)


def render(runs: list[Run], name: str, compared: Compared | None = None, path: Path | None = None) -> str:
    """Render runs in the format `name`. A page needs `path`, where it will be written, for relative links."""
    from runner.report import console, exports, html, markdown, nvbench, ranking

    if compared and compared.profiles is not None:
        return _render_profiles(runs, name, compared.profiles, compared)
    verdicts = compared.verdicts if compared else verdicts_in(runs)
    differences = compared.differences if compared else None
    match name:
        case "table":
            text = io.StringIO()
            console.print_tables(runs, text)
            if verdicts is not None:
                console.print_verdicts(verdicts, text, differences)
            return text.getvalue()
        case "md":
            if verdicts is None:
                return markdown.render_markdown(runs)
            return markdown.render_comment(runs, verdicts, differences, compared.failures if compared else ())
        case "csv":
            return exports.render_verdicts_csv(compared.verdicts) if compared else exports.render_csv(runs)
        case "html":
            changes = html.Changes("", [], compared.differences, compared.failures) if compared else None
            return html.render_page(runs, verdicts, path.resolve().parent if path else None, changes)
        case "junit":
            fail_on = compared.fail_on if compared else [gate for run in runs for gate in run.fail_on]
            return exports.render_junit(runs, verdicts, fail_on)
        case "verdicts":
            return as_json(verdicts or [], differences)
        case "nvbench":
            return nvbench.render_nvbench(runs)
        case "bencher":
            return exports.render_bencher(runs)
        case "github":
            return exports.render_github(runs)
        case "ranking":
            if ranked := ranking.render_ranking(runs):
                return ranked
            raise ConfigError("there are no candidates to rank. A `*` in a variant's path makes them")
    raise ConfigError(f"'{name}' is not a format. {suggest(name, FORMATS)}")


def write_file(path: Path, text: str) -> None:
    """Write a report to a path that the user gave, unless that is one of a run's own records."""
    try:
        real = path.resolve()
        in_run = (real.parent / RUN_FILE).exists() or (real.parent / SWEEP_FILE).exists()
        if in_run and real.name in (RESULTS_FILE, RUN_FILE, SWEEP_FILE, VERDICTS_FILE):
            raise ConfigError(f"{path} is part of a run's record. Choose another name for -o")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def write_report(folder: Path, runs: list[Run] | None = None) -> None:
    """Write report.html for a run, or for a sweep and each of its jobs, and ranking.json if there are candidates."""
    from runner.report.html import render_html
    from runner.report.ranking import render_ranking

    runs = runs or open_runs(folder)
    of_jobs = {run.path: [run] for run in runs} if open_sweep(folder) else {}
    for path, shown in (of_jobs | {folder: runs}).items():
        write_atomically(path / REPORT_FILE, render_html(shown))
        if ranking := render_ranking(shown):
            write_atomically(path / RANKING_FILE, ranking)
