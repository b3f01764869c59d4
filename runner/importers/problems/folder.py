"""Finding the problems in a folder, without reading any file outside it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from runner.errors import ConfigError, shorten, suggest
from runner.importers.files import MAX_LOG_LENGTH
from runner.importers.problems.documents import Document, read_document, read_documents
from runner.textfiles import read_text

DATA_VARIABLE = "FLASHINFER_TRACE_DIR"  # where SOL-ExecBench looks for saved tensors, after the problem's folder
_DEFINITION = "definition.json"
_WORKLOADS = "workload.jsonl"


@dataclass
class Problem:
    """The documents of one definition, as yet unchecked."""

    root: Path  # the folder that is imported
    definition: Document
    workloads: list[Document] = field(default_factory=list)
    solutions: list[Document] = field(default_factory=list)

    @property
    def name(self) -> str:
        return _text_of(self.definition, "name")

    @property
    def is_flashinfer(self) -> bool:
        """Whether its workloads are FlashInfer Trace's, which stand inside a trace."""
        return any("workload" in document.data for document in self.workloads)

    def saved_file(self, written: str) -> Path | None:
        """Find a workload's file of tensors. SOL-ExecBench's paths may begin with folders above the data set."""
        if self.is_flashinfer:
            return file_in(self.root, self.root / written)
        places = [(self.root, self.definition.path.parent), (self.root, self.root)]
        if named := os.environ.get(DATA_VARIABLE):
            places.append((Path(named), Path(named)))
        parts = written.split("/")
        paths = ((root, folder.joinpath(*parts[start:])) for root, folder in places for start in range(len(parts)))
        return next(filter(None, (file_in(*pair) for pair in paths)), None)


def file_in(root: Path, path: Path) -> Path | None:
    """Give the path if it is that of a plain file. Raises ConfigError if a link leads it out of `root`."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise ConfigError(f"{path} leads out of {root} by a symbolic link. Put a copy in the link's place")
    return path if os.path.isfile(path) else None


def _text_of(document: Document, key: str) -> str:
    if not isinstance(value := document.data.get(key), str):
        raise document.error((key,), "this field is required" if value is None else f"{shorten(value)} is not text")
    return value


def _required(root: Path, path: Path) -> Path:
    if not file_in(root, path):
        raise ConfigError(f"there is no file {path}")
    return path


def _walk(folder: Path, is_root: bool = False) -> Iterator[Path]:
    """Yield the entries below a folder that are neither folders nor hidden, in order."""
    if folder.is_symlink() and not is_root:
        raise ConfigError(f"{folder} is a symbolic link to a folder. Put a copy in the link's place")
    try:
        entries = sorted(folder.iterdir()) if folder.exists() else []
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from None
    for path in entries:
        if not path.name.startswith("."):
            yield from _walk(path) if os.path.isdir(path) else [path]


def _files(root: Path, folder: Path, suffix: str) -> list[Path]:
    return [_required(root, path) for path in _walk(folder) if path.suffix == suffix]


def _chosen(problems: list[Problem], names: Sequence[str]) -> list[Problem]:
    """Pick the problems that the names or patterns ask for. Without any, that is all."""

    def fits(problem: Problem, name: str) -> bool:
        return problem.name == name or fnmatchcase(problem.name, name)

    for name in names:
        if not any(fits(problem, name) for problem in problems):
            hint = suggest(name, (problem.name for problem in problems))
            raise ConfigError(f"{problems[0].root} has no definition {shorten(name)}. {hint}")
    return [problem for problem in problems if not names or any(fits(problem, name) for name in names)]


def _in_data_set(root: Path, names: Sequence[str], notes: list[str]) -> list[Problem]:
    """Read a data set, in which each workload and solution names its definition."""
    problems: dict[str, Problem] = {}
    for path in _files(root, root / "definitions", ".json"):
        problem = Problem(root, read_document(path))
        if (other := problems.setdefault(problem.name, problem)) is not problem:
            raise problem.definition.error(("name",), f"{other.definition.path} has this name too")
    chosen = _chosen(list(problems.values()), names) if problems else []

    def grouped(folder: str, suffix: str) -> dict[str, list[Document]]:
        groups = defaultdict(list)
        for path in _files(root, root / folder, suffix):
            for document in read_documents(path) if suffix == ".jsonl" else [read_document(path)]:
                groups[_text_of(document, "definition")].append(document)
        for name in sorted(groups.keys() - problems.keys()) if not names else ():
            notes.append(groups[name][0].explain(("definition",), f"left out, since {shorten(name)} is not defined"))
        return groups

    workloads, solutions = grouped("workloads", ".jsonl"), grouped("solutions", ".json")
    traces = grouped("traces", ".jsonl") if any(problem.name not in workloads for problem in chosen) else {}
    for problem in chosen:
        problem.workloads = workloads.get(problem.name) or traces.get(problem.name, [])
        problem.solutions = solutions[problem.name]
    return chosen


def _in_own_folders(root: Path, names: Sequence[str], notes: list[str]) -> list[Problem]:
    """Read problems that have a folder each, with their solutions in it."""
    paths = [root / _DEFINITION] if os.path.lexists(root / _DEFINITION) else _walk(root, is_root=True)
    problems = [Problem(root, read_document(_required(root, path))) for path in paths if path.name == _DEFINITION]
    chosen = _chosen(problems, names) if problems else []
    for problem in chosen:
        folder = problem.definition.path.parent
        problem.workloads = read_documents(_required(root, folder / _WORKLOADS))
        beside = [_required(root, path) for path in sorted(folder.glob("[!.]*.json")) if path.name != _DEFINITION]
        for path in (*beside, *_files(root, folder / "solutions", ".json")):
            if path.name.startswith("solution") or '"entry_point"' in read_text(path, MAX_LOG_LENGTH):
                problem.solutions.append(read_document(path))
            else:
                notes.append(f"{path} is not used, since it is no solution")
    return chosen


def find_problems(root: Path, names: Sequence[str], notes: list[str]) -> list[Problem]:
    """Read the problems of a folder, or those of them that have these names. `notes` gets what is left out."""
    read = _in_data_set if os.path.isdir(root / "definitions") else _in_own_folders
    if not (problems := read(root, names, notes)):
        raise ConfigError(
            f"{root} holds no problem. One of SOL-ExecBench has a {_DEFINITION}, and a data set of FlashInfer Trace "
            "has JSON files under definitions/"
        )
    return problems
