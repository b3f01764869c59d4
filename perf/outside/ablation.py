"""What each probe of the check catches alone, found by taking its row out of the table of probes."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from perf.peers import entries
from runner import api
from runner.results.checks import FAILED
from runner.results.records import Result
from runner.worker.check import checker
from tests.corpus.scoring import CPU, FOLDER

Run = Callable[[list[Any]], dict[Any, Result]]


def obey(switch: str) -> None:
    """Make each worker that this fork server starts leave out the probe that the file `switch` then names."""

    def take_out() -> None:
        name = Path(switch).read_text()
        checker.PROBES = tuple(probe for probe in checker.PROBES if probe.name != name)

    os.register_at_fork(after_in_child=take_out)


def _failed(result: Result) -> list[str]:
    return [name for name, status in result.checks.items() if status == FAILED]


def _run_config(config: Path, seed: int, *overrides: str) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        request = api.Request(str(config), overrides=[f"seed={seed}", f"output_dir={folder}", *overrides])
        return api.run(request).results


def _run_written(seed: int, chosen: list[tuple[Path, str]] | None = None) -> dict[tuple[Path, str], Result]:
    """Run the wrong implementations of tests/corpus, or the chosen cases of them."""
    results = {}
    for config in (CPU, FOLDER / "hidden.yaml"):
        variants = {name.partition("/")[2] for name, _ in entries(config) if "/wrong_" in name}
        if chosen is not None:
            variants = {name for name in variants if any(file == config and name in case for file, case in chosen)}
        if variants:
            run = _run_config(config, seed, f"variant=[{','.join(sorted(variants))}]")
            results |= {(config, result.case): result for result in run}
    return results if chosen is None else {key: results[key] for key in chosen}


def _without(name: str, switch: Path, results: dict[Any, Result], run: Run) -> tuple[int, list[Any]]:
    """Count the cases that a probe has failed, and list those of them that pass without it."""
    caught = [key for key, result in results.items() if name in _failed(result)]
    switch.write_text(name)
    again = run(caught) if caught else {}
    assert not any(name in result.checks for result in again.values()), f"{name} was not switched off"
    return len(caught), [key for key, result in again.items() if result.status == "ok" and not _failed(result)]


def report(switch: Path, seed: int, mutants: dict[Any, Result], run_mutants: Run) -> bool:
    """Print what each probe catches, and what passes without it. Return whether every probe is needed."""
    written = _run_written(seed)
    rows, are_needed = [], True
    for probe in checker.PROBES:
        print(f"Without {probe.name}", file=sys.stderr)
        mutant_count, lost_mutants = _without(probe.name, switch, mutants, run_mutants)
        written_count, lost_written = _without(probe.name, switch, written, partial(_run_written, seed))
        example = written[lost_written[0]].case if lost_written else ""
        cells = [f"`{probe.name}`", mutant_count, len(lost_mutants), written_count, len(lost_written), example]
        rows.append(f"| {' | '.join(map(str, cells))} |")
        are_needed &= bool(lost_mutants or lost_written)
    print(
        f"\n| Probe | Fails, of {len(mutants)} mutants | Alone | Of {len(written)} written faults | Alone | Such as |"
    )
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    return are_needed
