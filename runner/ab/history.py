"""The `history` command: which stored runs are followed, and in what order."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.ab.git import Repository, git
from runner.ab.inputs import changed_forms
from runner.errors import ConfigError
from runner.mlflow.reader import Reader
from runner.redaction import redact_text
from runner.results.folder import Run, has_tags, is_paired, open_runs
from runner.results.records import Result
from runner.stats.ancestry import Ancestry
from runner.stats.history import Lineage, Shift, Trend, find_trends


def _stored(reader: Reader, tags: Sequence[str], notice: Callable[[str], None]) -> list[Run]:
    """Open the runs that have results and these tags, oldest first.

    The sides of a comparison are left out, since they are measured another way.
    """
    runs = []
    for folder in reader.all_folders():
        try:
            if not is_paired(folder):
                runs += [run for run in open_runs(folder) if has_tags(run, tags) and run.results]
        except ConfigError as error:
            notice(f"warning: a run is left out: {error}")
    reader.tell_lacks(runs)
    return sorted(runs, key=lambda run: run.info.started)


def _ancestry(root: Path, commits: set[str]) -> Ancestry:
    """Ask a repository for those of the commits that it has, with their subjects and ancestors."""
    walk = ("rev-list", "--date-order", "--reverse", "--parents", "--ignore-missing", "--stdin")
    graph = git(root, *walk, feed="".join(f"{commit}\n" for commit in commits))
    parents = {commit: others for commit, *others in map(str.split, graph.splitlines())}
    subjects = {}
    if known := commits & parents.keys():
        log = ("log", "--no-walk", "--no-show-signature", "--encoding=UTF-8", "-z", "--format=%H %s", "--stdin")
        listed = os.fsencode(git(root, *log, feed="\n".join(known) + "\n")).decode(errors="replace")
        for entry in filter(None, listed.split("\0")):
            commit, _, subject = entry.partition(" ")
            subjects[commit] = redact_text(subject)
    return Ancestry(subjects, parents)


def _lineage(runs: list[Run], by: str | None, output_dir: Path, notice: Callable[[str], None]) -> Lineage:
    """Place the runs with the repository here or the one round them, whichever has more of their commits."""
    recorded = [run.info.environment.get("git_commit", "") for run in runs]
    commits = {commit for commit in recorded if re.fullmatch("[0-9a-f]{40,64}", commit)}
    ancestry, root, is_cut = Ancestry({}, {}), None, False
    for folder in (Path.cwd(), output_dir):
        with contextlib.suppress(ConfigError):
            if len(ancestry.order) < len(commits):
                repository = Repository.holding(folder)
                if len((known := _ancestry(repository.root, commits)).order) > len(ancestry.order):
                    ancestry, root = known, str(repository.root)
                    is_cut = ancestry.count_roots() > 1 and repository.is_shallow()
    unplaced = sum(commit not in ancestry.order for commit in recorded)
    if by == "commit" and (unplaced or is_cut):
        raise ConfigError(
            "not every run has a commit whose history this repository knows. Fetch them, or use --by time"
        )
    orders_runs = by != "time" and not is_cut and (not unplaced or len(ancestry.order) > 1)
    if by is None and not orders_runs and len(commits) > 1:
        notice("note: the runs are in the order of time, since this repository lacks the history of their commits")
    return Lineage(ancestry, root, orders_runs)


def _with_inputs(trend: Trend, runs: Mapping[str, Run]) -> Trend:
    """Note where a line's inputs have changed, which can make a step or hide one."""

    def rounds(run: str) -> list[Result]:
        return [result for result in runs[run].results if (result.case, result.device) == (trend.case, trend.device)]

    def noted(shifts: list[Shift]) -> list[Shift]:
        return [replace(shift, inputs=changed_forms(rounds(shift.previous_run), rounds(shift.run))) for shift in shifts]

    if trend.shifts or trend.doubt:
        return replace(trend, shifts=noted(trend.shifts), possible=noted(trend.possible))
    first, latest = (trend.ancestors or trend.sightings)[0], trend.sightings[-1]
    inputs = changed_forms(rounds(first.run), rounds(latest.run))
    return replace(trend, doubt="inputs", inputs=inputs) if inputs else trend


def history_of(
    pattern: str, tags: Sequence[str], by: str | None, threshold: float, reader: Reader, notice: Callable[[str], None]
) -> list[Trend]:
    """Follow the cases that match `pattern` over the stored runs. `by` is "commit", "time", or None for either."""
    runs = _stored(reader, tags, notice)
    if not runs:
        with_tags = f" and the tags {', '.join(tags)}" if tags else ""
        raise ConfigError(f"{reader} holds no run with results{with_tags}")
    lineage = _lineage(runs, by, reader.output_dir, notice)
    if lineage.orders_runs:
        runs.sort(key=lambda run: lineage.ancestry.order.get(run.info.environment.get("git_commit", ""), -1))
    # Brackets stand for themselves, since the names of cases have them.
    glob = re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
    trends = find_trends(runs, lambda result: any(map(glob.fullmatch, (result.case, result.bench))), threshold, lineage)
    if not trends:
        raise ConfigError(f"no case with a time matches '{pattern}'. One of the cases is {runs[-1].results[0].case}")
    by_id = {run.id: run for run in runs}
    return [_with_inputs(trend, by_id) for trend in trends]
