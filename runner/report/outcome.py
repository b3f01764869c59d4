"""Why a command has failed, from what it stored. Its exit code and the first lines of its page both come from here."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from runner.results.folder import RUN_FILE, Run, open_runs
from runner.results.verdicts import FAILING, Verdict
from runner.stats.verdict import fails
from runner.units import abridged, counted

_NAMED = 3


def _count_cases(runs: Sequence[Run], statuses: Collection[str]) -> int:
    return sum(len({result.case_key for result in run.results if result.status in statuses}) for run in runs)


def _are(count: int, word: str) -> str:
    return f"{counted(count, 'case')} {'is' if count == 1 else 'are'} {word}"


def failed_cases(runs: Sequence[Run]) -> list[str]:
    """Count the cases that failed: in all, or on each side of a comparison."""
    counts: dict[str, int] = defaultdict(int)
    for run in runs:
        side = f" on side {run.info.swept.get('side')}" if run.verdicts is not None else ""
        counts[side] += len({result.case_key for result in run.results if result.failed})
    return [f"{counted(count, 'case')} failed{side}" for side, count in counts.items() if count]


def closed_gates(runs: Sequence[Run]) -> dict[str, str]:
    """The words of `fail_on` that fail these runs, each with what was seen."""
    gates = {}
    if count := sum(len(run.info.suspects) for run in runs if "suspect" in run.fail_on):
        gates["suspect"] = f"there {'is' if count == 1 else 'are'} {counted(count, 'suspect')}"
    if count := _count_cases([run for run in runs if "skipped" in run.fail_on], ["skipped"]):
        gates["skipped"] = _are(count, "skipped")
    return gates


def reasons_in_results(runs: Sequence[Run]) -> list[str]:
    """Say how the results fail a command. One that has measured nothing fails too."""
    reasons = failed_cases(runs) + [f"{seen}, and fail_on has {gate}" for gate, seen in closed_gates(runs).items()]
    return reasons or ([] if _count_cases(runs, ["ok"]) else ["nothing was measured"])


def reasons_in_verdicts(verdicts: list[Verdict], fail_on: Collection[str]) -> list[str]:
    """Say how the verdicts fail the gate, if they do."""
    is_strict = "inconclusive" in fail_on
    if not fails(verdicts, is_strict):
        return []
    reasons = []
    for word in (*FAILING, "inconclusive") if is_strict else FAILING:
        if count := sum(verdict.verdict == word for verdict in verdicts):
            seen = f"{counted(count, 'comparison')} failed" if word == "failed" else _are(count, word)
            reasons.append(seen if word in FAILING else f"{seen}, and fail_on has {word}")
    if count := sum(verdict.memory_failure is not None for verdict in verdicts):
        reasons.append(f"fail_on=memory fails {counted(count, 'case')}")
    return reasons or ["no case could be compared"]


def _failed(reasons: Sequence[str]) -> list[str]:
    return [f"Failed: {'; '.join(reasons)}."] if reasons else []


def failures_of_compare(exit_code: int, verdicts: list[Verdict], fail_on: Collection[str]) -> list[str]:
    """Say why `compare` has failed, if it has. That is not stored, so its exit code is given."""
    reasons = reasons_in_verdicts(verdicts, fail_on) or ["the new run skipped a case, and fail_on has skipped"]
    return _failed(reasons if exit_code else [])


def _unfinished(runs: Sequence[Run]) -> list[str]:
    if not (left := [run for run in runs if not run.is_over]):
        return []
    word = "Interrupted" if any(run.info.status == "interrupted" for run in left) else "Not finished"
    names = abridged([run.path.name for run in left], _NAMED)
    jobs = f" from {'jobs' if len(left) > 1 else 'job'} {names}" if len(runs) > 1 else ""
    return [f"{word}, so cases may be missing{jobs}."]


def is_whole(runs: Sequence[Run]) -> bool:
    """Whether the runs of one command stand for all of it, and are not one job of several."""
    own = runs[0].path
    return len(runs) > 1 or not runs[0].is_job or all(file.parent == own for file in own.parent.glob(f"*/{RUN_FILE}"))


def with_other_side(runs: Sequence[Run]) -> Sequence[Run]:
    """Add the rest of a comparison to runs that are a part of one, since it passes or fails as a whole."""
    sweep = runs[0].sweep
    return open_runs(runs[0].path.parent) if sweep and sweep.paired and not is_whole(runs) else runs


def by_command(runs: Sequence[Run]) -> list[list[Run]]:
    """Group runs by the command that made them."""
    groups: dict[Path, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.path.parent if run.is_job else run.path].append(run)
    return list(groups.values())


def failures_of(runs: Sequence[Run]) -> list[str]:
    """The sentences that say why the command that made these runs has failed. There are none if it has passed."""
    if not runs:
        return _failed(reasons_in_results(runs))
    if bisection := runs[0].bisection:  # commits that fail on the way do not count
        return [] if bisection.commit else _failed(["no commit is named"])
    runs = [replace(run, winners=None) if run.winners else run for run in with_other_side(runs)]
    sentences = _unfinished(runs)
    reasons = reasons_in_results(runs) if not sentences or any(run.results for run in runs) else []
    if (verdicts := runs[0].verdicts) is not None:
        reasons = reasons_in_verdicts(verdicts, [gate for run in runs for gate in run.fail_on]) + reasons
    sweep = runs[0].sweep
    return sentences + _failed(reasons) + ([sweep.failure] if sweep and sweep.failure and is_whole(runs) else [])
