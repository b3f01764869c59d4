"""What a comparison has compared: its command, its old side and its new, and how they differ."""

import shlex
from collections.abc import Sequence

from runner.report.outcome import by_command, with_other_side
from runner.report.rows import run_numbers
from runner.report.tables import Column, filled
from runner.results.definitions import changed_code, changed_definitions
from runner.results.folder import Run

_SIDES = ("old (side A)", "new (side B)")


def _commit(run: Run) -> str:
    environment = run.info.environment
    commit = environment.get("git_commit", "")[:12]
    return f"{commit} with changes" if commit and environment.get("git_dirty") else commit


def _of_comparison(runs: Sequence[Run]) -> Sequence[Run]:
    """All the sides of the one `ab` or `bisect` that these runs are of. There are none for other runs."""
    is_paired = len(by_command(runs)) == 1 and runs[0].sweep and runs[0].sweep.paired
    return with_other_side(runs) if is_paired else []


def _sides_of_ab(runs: Sequence[Run]) -> Sequence[Run]:
    sides = _of_comparison(runs)
    return sides if len(sides) == 2 and "step" not in sides[0].info.swept else []


def _stored_run(run: Run, numbers: dict[str, str]) -> str:
    """Name a side of `compare`. Its number is the one in the tables."""
    name = f"run {numbers[run.folder_id]}, {run.folder_id}" if numbers else run.id
    return f"{name}, at commit {commit}" if (commit := _commit(run)) else name


def sides_of(runs: list[Run], is_compare: bool) -> dict[str, str]:
    """Say what was compared, if anything was. `compare` gives its old runs first."""
    if is_compare:
        return {
            name: _stored_run(run, run_numbers(runs)) for name, run in zip(_SIDES, runs[:1] + runs[-1:], strict=False)
        }
    facts = {}
    if sides := _of_comparison(runs):
        facts["command"] = shlex.join(sides[0].info.command)
    for name, run in zip(_SIDES, _sides_of_ab(runs), strict=False):
        if commit := _commit(run):
            facts[name] = f"commit {commit}"
    return {name: text for name, text in facts.items() if text}


def differences_of_sides(runs: list[Run]) -> list[str]:
    """List the keys and the files in which the sides of an `ab` differ."""
    sides = _sides_of_ab(runs)
    code = changed_code(sides[:1], sides[1:])
    if code and (checkout := sides[1].info.environment.get("git_folder")):  # which is gone by now
        code = [line.replace(f"{checkout}/", "", 1) for line in code]
    return [*changed_definitions(sides[:1], sides[1:]), *code]


def step_columns(runs: list[Run]) -> list[Column]:
    """The commits that each step of a `bisect` has compared."""
    sides = [run for run in _of_comparison(runs) if "step" in run.info.swept]
    old, new = ([run for run in sides if run.info.swept.get("side") == side] for side in "AB")
    columns = [
        Column("step", [str(run.info.swept.get("step")) for run in new]),
        Column(_SIDES[0], list(map(_commit, old[: len(new)])), numeric=False),
        Column(_SIDES[1], list(map(_commit, new)), numeric=False),
    ]
    return filled(columns)
