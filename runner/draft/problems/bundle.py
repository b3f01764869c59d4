"""The config of a folder's problems, and the new folder beside it that holds their code and their tensors."""

import json
import textwrap
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.draft.draft import in_one_line, with_comment
from runner.draft.files import new_files, require_new
from runner.draft.problems.code import problem_code
from runner.draft.problems.names import label
from runner.draft.problems.solutions import Files, read_variant
from runner.draft.problems.workloads import Workloads
from runner.errors import ConfigError, shorten
from runner.importers.problems.documents import Unsupported
from runner.importers.problems.folder import Problem, find_problems
from runner.importers.problems.schema import Solution
from runner.textfiles import printable

_REFERENCE = "reference"
_MOST_ROWS = 16  # more go into a file of their own
_MOST_DESCRIBED = 100  # characters


class ImportedBenchmark(NamedTuple):
    name: str
    workloads: int
    solutions: list[str]  # the names of their variants


class ImportedProblems(NamedTuple):
    """What was written of a folder's problems."""

    config: Path
    folder: Path
    benchmarks: list[ImportedBenchmark]
    notices: list[str]  # what was left out or changed, as the config notes it too


class _Benchmark:
    """One problem, as the lines of a benchmark and the files that it names."""

    def __init__(self, problem: Problem, name: str, folder: str) -> None:
        self.notes: list[str] = []
        self._workloads = workloads = Workloads(problem, self.notes)
        self._folder = folder
        self.files: Files = {
            f"{folder}/reference.py": workloads.definition.reference,
            f"{folder}/problem.py": problem_code(workloads),
            f"{folder}/harness.py": (resources.files("runner") / "worker/problem_harness.py").read_text(),
            **{f"{folder}/{place}": path for path, place in workloads.files.items()},
        }
        self._variants = {_REFERENCE: in_one_line({"call": f"{folder}/reference.py:run", "check": False})}
        self._add_solutions(problem)
        self.summary = ImportedBenchmark(name, len(workloads.rows), list(self._variants)[1:])
        self.lines = [f"{in_one_line(name)}:", *(f"  {line}" for line in self._lines())]

    def _check(self, answer: str = "answer") -> dict[str, str]:
        return {"reference": f"{self._folder}/problem.py:{answer}", "compare": f"{self._folder}/problem.py:close"}

    def _add_solutions(self, problem: Problem) -> None:
        taken = {_REFERENCE}
        for document in problem.solutions:
            try:
                solution = document.read(Solution)
                if solution.definition != problem.name:
                    mismatch = f"this is of {shorten(solution.definition)}, not of {shorten(problem.name)}"
                    raise Unsupported(document.explain(("definition",), mismatch))
                name = label(solution.name, taken, others=".-")
                variant = read_variant(document, solution, problem.root, f"{self._folder}/solutions/{name}", self.notes)
            except Unsupported as error:
                self.notes.append(f"left out the solution {shorten(document.data.get('name'), 120)}: {error}")
                continue
            keys = {**variant.keys, "candidate": True}
            if solution.spec.destination_passing_style:
                keys["inputs"] = f"{self._folder}/problem.py:inputs_and_outputs"
                keys["check"] = {**self._check(), "ignore": ["result"]}  # as the harnesses do
            if variant.answer != "answer":
                keys["check"] = self._check(variant.answer)
            languages = ", ".join(solution.spec.languages) or solution.spec.language
            hardware = ", ".join(solution.spec.target_hardware) or "any device"
            about = f"{languages}, for {hardware[:_MOST_DESCRIBED]}"
            self._variants[name] = with_comment(in_one_line(keys), about)
            self.files |= variant.files

    def _sizes(self) -> dict[str, Any]:
        """Make the keys that hold the workloads. A value that all share stands once."""
        workloads, rows = self._workloads, self._workloads.rows
        shared = {name: value for name, value in rows[0].items() if all(repr(row[name]) == repr(value) for row in rows)}
        points = [{name: row[name] for name in rows[0] if name not in shared} for row in rows]
        shared.pop("workload", None)
        axes = [workloads.names[name] for name in workloads.definition.axes]
        derived = workloads.derived | {name: f"floor({workloads.derived[name]})" for name in workloads.floats}
        return {
            "axes": {name: value for name, value in shared.items() if name in axes} | workloads.constants,
            "points": points if points[0] else [],
            "x": next((name for name in points[0] if name in axes), None),
            "let": derived | {name: value for name, value in shared.items() if name not in axes},
        }

    def _lines(self) -> list[str]:
        description = textwrap.shorten(self._workloads.definition.description or "", _MOST_DESCRIBED, placeholder="...")
        keys = {
            "kind": "python",
            "description": printable(description),
            **self._sizes(),
            "inputs": f"{self._folder}/problem.py:inputs",
            "check": self._check(),
        }
        if len(keys["points"]) > _MOST_ROWS:
            table = f"{self._folder}/workloads.jsonl"
            self.files[table] = "".join(f"{json.dumps(row)}\n" for row in keys["points"])
            keys["points"] = table
        lines = [f"# {printable(note)}" for note in self.notes]
        for key, value in keys.items():
            if value and isinstance(value, list):
                lines += [f"{key}:", *(f"  - {in_one_line(row)}" for row in value)]
            elif value:
                lines.append(f"{key}: {in_one_line(value)}")
        return [*lines, "variants:", *(f"  {in_one_line(name)}: {text}" for name, text in self._variants.items())]


def import_problems(source: Path, config: Path, names: Sequence[str]) -> ImportedProblems:
    """Write a config of the problems in `source`, or of those with these names."""
    folder = config.with_name(f"{label(config.stem, set())}_files")
    require_new("import", config, folder)
    notes: list[str] = []
    benchmarks: list[_Benchmark] = []
    taken: set[str] = set()
    problems = find_problems(source, names, notes)
    for problem in problems:
        name = label(problem.name or "_", taken)
        try:
            benchmarks.append(_Benchmark(problem, name, f"{folder.name}/{name}" if problems[1:] else folder.name))
        except Unsupported as error:
            if len(problems) == 1:
                raise
            notes.append(f"left out {shorten(problem.name, 120)}: {error}")
    if not benchmarks:
        raise ConfigError("no problem can be imported:\n" + "\n".join(f"  {note}" for note in notes))
    lines = [f"# {printable(note)}" for note in notes]
    lines += ["bench:", *(f"  {line}" for benchmark in benchmarks for line in benchmark.lines)]
    files = {config.parent / place: content for benchmark in benchmarks for place, content in benchmark.files.items()}
    with new_files(files | {config: "\n".join(lines) + "\n"}):
        try:
            Jobs(Request(config)).expand()
        except ConfigError as error:
            advice = "the config would be refused, so none is written. Name fewer problems"
            raise ConfigError(f"{advice}: {error}") from None
    notes += [f"{benchmark.summary.name}: {note}" for benchmark in benchmarks for note in benchmark.notes]
    return ImportedProblems(config, folder, [benchmark.summary for benchmark in benchmarks], notes)
