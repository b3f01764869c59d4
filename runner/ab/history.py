"""The `history` command: which stored runs are followed, and in what order."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.ab.git import Repository
from runner.errors import ConfigError
from runner.results.folder import Run, has_tags, is_paired, list_folders, open_runs
from runner.stats.history import Trend, find_trends


def _stored(output_dir: Path, tags: Sequence[str], notice: Callable[[str], None]) -> list[Run]:
    """Open the runs that have results and these tags, oldest first.

    The sides of a comparison are left out, since they are measured another way.
    """
    runs = []
    for folder in list_folders(output_dir):
        try:
            if not is_paired(folder):
                runs += [run for run in open_runs(folder) if has_tags(run, tags) and run.results]
        except ConfigError as error:
            notice(f"warning: a run is left out: {error}")
    return sorted(runs, key=lambda run: run.info.started)


def _by_commit(runs: list[Run], output_dir: Path) -> list[Run] | None:
    """Sort the runs by commit. None unless the repository here, or the one round the runs, has the commit of each."""
    commits = [run.info.environment.get("git_commit", "") for run in runs]
    if not all(re.fullmatch("[0-9a-f]{40,64}", commit) for commit in commits):
        return None
    for folder in (Path.cwd(), output_dir):
        with contextlib.suppress(ConfigError):
            if (order := Repository.holding(folder).order_of(set(commits))) and order.keys() >= set(commits):
                return sorted(runs, key=lambda run: order[run.info.environment["git_commit"]])
    return None


def history_of(
    pattern: str, tags: Sequence[str], by: str | None, threshold: float, output_dir: Path, notice: Callable[[str], None]
) -> list[Trend]:
    """Follow the cases that match `pattern` over the stored runs. `by` is "commit", "time", or None for either."""
    runs = _stored(output_dir, tags, notice)
    if not runs:
        with_tags = f" and the tags {', '.join(tags)}" if tags else ""
        raise ConfigError(f"{output_dir} holds no run with results{with_tags}")
    ordered = None if by == "time" else _by_commit(runs, output_dir)
    if ordered is None and by == "commit":
        raise ConfigError("not every run has a commit that this repository knows. Fetch them, or use --by time")
    commits = {run.info.environment.get("git_commit") for run in runs} - {None}
    if ordered is None and by is None and len(commits) > 1:
        notice("note: the runs are in the order of time, since not every one has a commit that this repository knows")
    # Brackets stand for themselves, since the names of cases have them.
    glob = re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
    trends = find_trends(
        ordered or runs, lambda result: any(map(glob.fullmatch, (result.case, result.bench))), threshold
    )
    if not trends:
        raise ConfigError(f"no case with a time matches '{pattern}'. One of the cases is {runs[-1].results[0].case}")
    return trends
