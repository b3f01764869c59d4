"""Choosing the installed modules that a fork server imports for the workers of a benchmark.

The first worker imports them itself, and notes their order. Later ones are spared those that the code is sure to import
with nothing set beforehand. worker/preloading.py then verifies that importing them leaves the server fit to fork.
"""

import ast
import os
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from runner.config.benchmark import Benchmark
from runner.config.fields import PathTo
from runner.config.paths import texts_of
from runner.config.patterns import code_files

Step = tuple[str, str | None, str]  # a module, its file, and a digest of the process when its import began
Steps = tuple[Step, ...]

_LEAST_MODULES = 50  # fewer are not worth a server
_SETS_OR_IMPORTS = re.compile(
    r"\b(putenv|unsetenv|import_module|__import__|exec|mock|reload)\b|\benviron\.(?!get|copy)|\bmodules\.(?!get)"
)
_READ_WHEN_USED = re.compile(r"torch\.(backends|\w+\.config)\.")


def functions_of(benchmark: Benchmark) -> frozenset[str]:
    """Name the functions that a benchmark's workers load, as its keys do, and the folder that imports look in."""
    own = {text for _, target, text in texts_of(benchmark) if target is PathTo.FUNCTION}
    return frozenset(own.union([f"{benchmark.folder}:"], *map(functions_of, benchmark.embedded)))


def function_choices(benchmark: Benchmark) -> list[frozenset[str]]:
    """Give the sets of functions whose imports a server may have made for a benchmark's worker, the best first.

    A candidate's worker begins by loading what all candidates share, as their reference's stand-in did.
    """
    functions, own = functions_of(benchmark), code_files(benchmark)
    shared = frozenset(function for function in functions if function.rpartition(":")[0] not in own)
    return [shared, functions] if benchmark.candidate and shared != functions else [functions]


def _modules_in(statement: ast.AST) -> Iterator[str]:
    """Yield each module that the import statements within a statement may name, with its parents."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".").split(".")
                yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _sets_what_imports_read(tree: ast.Module) -> bool:
    """Whether a file may set a variable, change an imported module, or import by a name that it works out."""
    imported = {(node.asname or node.name).partition(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    for node in ast.walk(tree):
        target = None
        if isinstance(node, ast.Call):
            if _SETS_OR_IMPORTS.search(called := ast.unparse(node.func)):
                return True
            target = node.args[0] if called == "setattr" and node.args else None
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        text = ast.unparse(target) if target else ""
        if re.split(r"\W", text)[0] in imported and not _READ_WHEN_USED.match(text):
            return True
    return False


class _Imports(NamedTuple):
    """What reading the user's files tells of their imports."""

    sure: set[str]  # at the head of a file or of a function that a key names
    doubtful: set[str]  # these may depend on the case, or on a call before them


def _read_imports(files: Collection[str], functions: Collection[str]) -> _Imports | None:
    """Sort the imports of some files. None means that none of them can be made beforehand."""
    imports = _Imports(set(), set())
    for path in files:
        try:
            tree = ast.parse(Path(path).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        if _sets_what_imports_read(tree):
            return None
        for statement in tree.body:
            if isinstance(statement, ast.Expr) and not re.match(r"['\"]|sys\.path\.", ast.unparse(statement)):
                break
            heads: list[ast.stmt] = [statement] if isinstance(statement, ast.Import | ast.ImportFrom | ast.Try) else []
            if isinstance(statement, ast.FunctionDef) and f"{path}:{statement.name}" in functions:
                body = statement.body[ast.get_docstring(statement) is not None :]
                heads = list(takewhile(lambda line: isinstance(line, ast.Import | ast.ImportFrom), body))
            imports.sure.update(*map(_modules_in, heads))
        imports.doubtful.update(_modules_in(tree))
    return _Imports(imports.sure, imports.doubtful - imports.sure)


class Lesson:
    """The imports of a worker's first case, which hold for other workers that load the same files."""

    def __init__(self, steps: Steps, files: Collection[str], functions: Collection[str]) -> None:
        """`files` are the user's Python files that the worker ran, and `functions` what its benchmark names."""
        self.steps = steps
        self._files, self._functions = files, functions
        self._names = {name for name, _, _ in steps}
        self._basis = self._read_basis()

    def _read_basis(self) -> object:
        """Read what the lesson rests on: the files' imports, and the files beside them that could hide a package."""
        beside = {
            path
            for folder in set(map(os.path.dirname, self._files))
            for path in Path(folder).glob("*")
            if path.stem in self._names
        }
        return _read_imports(self._files, self._functions), beside

    def holds(self) -> bool:
        """Whether the files, which may have been edited, still import what they did."""
        return self._read_basis() == self._basis

    def steps_for(self, functions: Collection[str]) -> Steps:
        """Give the steps up to the first that a benchmark with these functions is not sure to make."""
        if not (own := _read_imports(self._files, functions)):
            return ()
        return worth_a_server(tuple(takewhile(lambda step: step[0] not in own.doubtful, self.steps)))


def worth_a_server(steps: Steps) -> Steps:
    return steps if len(steps) >= _LEAST_MODULES else ()
