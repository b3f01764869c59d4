"""The baseline: what a fresh process has once it has imported some of the caller's modules, and nothing else.

A worker would not do. Its `env` and its rank change what an import gives, and those are not the caller's doing.
"""

import contextlib
import dis
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple, Self

from runner.carry import objects_internals, switches_internals
from runner.carry.patches import find_patches, name_of, package_of
from runner.carry.snapshot import Place, Snapshot, is_users, take_snapshot
from runner.errors import BadValue
from runner.framing import keep_from_forks

_MARK = "KERNRIG_BASELINE"  # in the environment of the fresh process
_TIMEOUT_S = 600
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
ALWAYS_SEARCHED = ("torch", "numpy")  # for patches


class Question(NamedTuple):
    """What the fresh process is to import."""

    imports: tuple[str, ...]  # modules, and the paths of torch's libraries
    loaded: tuple[str, ...]  # the caller's own modules, which a function may import once it is called
    search_path: tuple[str, ...]


class Baseline(NamedTuple):
    """A fresh process after its imports."""

    imports: list[str]  # in order, with those that functions would make
    snapshot: Snapshot
    names: set[str]  # that the code of the user's modules mentions, and of the modules whose objects they hold
    packages: set[str]  # that are loaded
    patches: dict[Place, str | None]  # the name of each piece of the user's code that is in an installed package
    switches: dict[str, str]
    modes: list[str]
    ops: set[str]


_of_torch_alone: dict[object, Baseline] = {}  # by the environment, since most functions need no module of the user's


def import_one(name: str) -> None:
    objects_internals.load_library(name) if os.path.isabs(name) else importlib.import_module(name)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def names_in(codes: Iterable[CodeType]) -> set[str]:
    """The names and the short texts in some code, with which it may look up an op or a module."""
    parts = [part for code in codes for part in _nested(code)]
    return {name for part in parts for name in (*part.co_names, *part.co_consts) if isinstance(name, str)}


def imported_by(codes: Iterable[CodeType], modules: Iterable[str]) -> list[str]:
    """Pick the modules that some code may import when it runs."""
    parts = (part for code in codes for part in _nested(code))
    importing = (part for part in parts if _IMPORT_NAME in part.co_code[::2] or "import_module" in part.co_names)
    names = {piece for name in names_in(importing) for piece in name.split(".")}
    return [module for module in modules if module.rpartition(".")[2] in names]


def _answer(question: Question) -> Baseline:
    sys.path[:] = question.search_path
    importlib.invalidate_caches()
    imports: list[str] = []
    waiting, before = list(question.imports), set(sys.modules)
    while True:
        for name in waiting:
            import_one(name)
        imports += waiting
        snapshot, codes = take_snapshot(name for name in list(sys.modules) if name not in before and is_users(name))
        if not (waiting := [name for name in imported_by(codes, question.loaded) if name not in sys.modules]):
            break
    packages = set(map(package_of, sys.modules)) - sys.stdlib_module_names - {"runner", "__main__"}
    users = find_patches(packages | sys.stdlib_module_names).users
    patches = {place: name_of(value) for place, value in users.items()}
    switches, modes, ops = {}, [], set()
    if "torch" in sys.modules:
        switches = switches_internals.describe_switches()
        modes, ops = switches_internals.active_modes(), objects_internals.op_names()
    return Baseline(imports, snapshot, names_in(codes) | snapshot.homes, packages, patches, switches, modes, ops)


def _serve() -> None:
    """Answer each question in a fork, so that torch is imported once, and no answer has another's imports."""
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):  # which the user's imports may use
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    for name in sys.argv[1:]:
        import_one(name)
    while questions.peek(1):
        question = pickle.load(questions)
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                return
            continue
        signal.alarm(_TIMEOUT_S)
        try:
            answer = pickle.dumps(_answer(question))
        except BaseException as error:
            answer = pickle.dumps(traceback.format_exception_only(error)[-1].strip())
        answers.write(answer)
        answers.flush()
        os._exit(0)


class FreshProcess:
    """The process that gives baselines. It starts with the first question that needs it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._process: subprocess.Popen[bytes] | None = None
        self._answers: dict[Question, Baseline] = {}

    def begin(self) -> None:
        """Begin the questions of one call of `runner.bench`."""
        self._answers.clear()
        if _MARK in os.environ:
            raise BadValue("runner.bench is called as a module is imported. Put the call in a function or a script")

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)  # with whatever an import has started

    def _ask(self, question: Question) -> Baseline:
        if self._process is None or self._process.poll() is not None:
            start = "from runner.carry.baseline import _serve; _serve()"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, *({"torch"} & sys.modules.keys())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment | {_MARK: "1"},
                start_new_session=True,
            )
            keep_from_forks(self._process.stdin)
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(question, self._process.stdin)
            self._process.stdin.flush()
            answer: Baseline | str = pickle.load(self._process.stdout)
        except (EOFError, OSError):
            self.close()
            answer = f"it crashed, or took over {_TIMEOUT_S} s"
        if isinstance(answer, str):
            raise BadValue(f"a fresh process cannot import {', '.join(question.imports) or 'torch'}: {answer}")
        return answer

    def baseline(self, imports: Collection[str], loaded: Collection[str]) -> Baseline:
        """What a fresh process has after `imports`. `loaded` names all the caller's modules that it could import."""
        if not imports and "torch" not in sys.modules:
            return Baseline([], Snapshot(), set(), set(), {}, {}, [], set())
        question = Question(tuple(imports), tuple(loaded), tuple(map(os.path.abspath, sys.path)))
        known: dict[Any, Baseline] = self._answers if imports else _of_torch_alone
        key = question if imports else (frozenset(self._environment.items()), frozenset(os.sched_getaffinity(0)))
        if key not in known:
            known[key] = self._ask(question)
        return known[key]
