"""The case in which a reference stands in for the candidates, to work out its answers in a process that has none."""

import ast
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark, TensorBenchmark, parse_benchmark
from runner.config.check import Check
from runner.config.kinds import BUILT_IN_KINDS
from runner.config.patterns import shared_functions
from runner.config.settings import Settings
from runner.config.stored import dump_benchmark
from runner.errors import BadReference
from runner.launch.blame import Fault
from runner.launch.stamps import stamp_of
from runner.plan.case import Case

_BAD_REFERENCE = BadReference.__name__
_DEADLINES = 3  # that a stand-in has, since it calls the reference three times before its first answer is stored
_OF_THE_CHECK = (*Settings.model_fields, "check")
_OF_THE_CALL = ("folder", "let", "tensors", "args", "inputs", "arrays", "autograd", "init", "train", "axes", "points")


class Answers(NamedTuple):
    """What has come of a stand-in."""

    folder: str | None = None
    fault: Fault | None = None  # the reference's own, for which no candidate is to blame


def _stand_ins(benchmark: Benchmark) -> list[dict[str, Any]]:
    """Dump a candidate with its reference as the code. What `check.reference` names may be a function or a module."""
    assert benchmark.check
    own = dump_benchmark(benchmark, with_variants=False)
    checked = {key: own[key] for key in _OF_THE_CHECK}
    if against := benchmark.check.against:
        return [{**against, **checked, "candidate": False}]
    kept = (*_OF_THE_CALL, *(["kwargs"] if benchmark.kind == "python" else []))
    called = {"kind": "python", **{key: own[key] for key in kept if key in own}, **checked}
    keys = ("module", "call") if "module" in own else ("call", "module")
    return [{**called, key: benchmark.check.reference} for key in keys]


@lru_cache(maxsize=64)
def _asks_for_variant(path: str, _stamp: object) -> bool:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        return bool(re.search(r"'variant'|kwarg=arg", ast.dump(ast.parse(Path(path).read_bytes()))))
    return False


def _files_of(benchmark: Benchmark) -> Iterator[str]:
    yield from (function.rpartition(":")[0] for function, _ in shared_functions(benchmark))


def _of_reference(fault: Fault | None) -> Fault | None:
    """A stand-in's fault as each candidate would have it. One that hangs or crashes cannot say whose it is."""
    if fault and fault.status in ("timeout", "crashed"):
        return Fault("error", f"the reference or the inputs fail: {fault.reason}", [], _BAD_REFERENCE)
    return fault


def _can_share(case: Case, check: Check) -> bool:
    """Whether a case is a candidate's on this host, with a reference that a stand-in is sure to call as it would."""
    benchmark = case.benchmark
    if not (benchmark.candidate and isinstance(benchmark, TensorBenchmark)) or case.backend or case.slots[0].machine:
        return False
    if check.against:
        return check.enabled and check.variant != case.values["variant"]
    return bool(check.enabled and check.reference and benchmark.kind in BUILT_IN_KINDS and not benchmark.given_apart())


class StandIns:
    """The answers of one command's references."""

    def __init__(self) -> None:
        self._known: dict[str, Answers] = {}

    def answers(
        self, case: Case, run: Path, scratch: Path, work_out: Callable[[Case, str], Fault | None] | None
    ) -> Answers:
        """Give the answers for a candidate's case. If they are not known yet, `work_out` runs a stand-in."""
        benchmark, check = case.benchmark, case.benchmark.check
        if not (check and _can_share(case, check)):
            return Answers()
        stand_ins, left_out = _stand_ins(benchmark), benchmark.constant_names() if check.against else []
        values = {name: value for name, value in case.values.items() if name not in left_out}
        # A variant has its own name. A function has the candidate's, which may change what it is asked.
        reads_name = re.search(r"\bvariant\b", repr({**stand_ins[0], "check": None})) or any(
            _asks_for_variant(path, stamp_of(path)) for path in _files_of(benchmark)
        )
        if check.against or not reads_name:
            values["variant"] = ""
        key = repr((run, {**stand_ins[0], "measure": None}, values, case.slots, case.env))
        if key not in self._known and work_out:
            folder = tempfile.mkdtemp(prefix="answers-", dir=scratch)
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            timeout = benchmark.timeout.model_copy(update={"case_s": _DEADLINES * benchmark.timeout.case_s})
            for dumped in stand_ins:
                stand_in = parse_benchmark(dumped).model_copy(update={"timeout": timeout})
                fault = work_out(replace(case, benchmark=stand_in, values=values), folder)
                if os.listdir(folder) or not (fault := _of_reference(fault)) or fault.error_type == _BAD_REFERENCE:
                    break
            is_bad = fault and fault.error_type == _BAD_REFERENCE and not os.listdir(folder)
            self._known[key] = Answers(folder, fault if is_bad else None)
        return self._known.get(key, Answers())
