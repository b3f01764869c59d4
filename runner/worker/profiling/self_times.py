"""Self times as cProfile and torch.profiler record them, by the place where they were spent.

Each reader takes some runs, and gives a tally for each. A profiler's own cost in each call is taken out: half of it
from the function that is called, and half from its caller.
"""

import cProfile
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from types import CodeType
from typing import Any, Literal, NamedTuple

from torch.autograd.profiler import profile

from runner.collector import collector_paused
from runner.errors import BadValue
from runner.installed import is_installed, is_kernrigs, is_standard_library
from runner.plan.sources import is_cached_by_content
from runner.results.traced_calls import dtype_in_trace
from runner.worker.device import Timed
from runner.worker.timing.cpu import run_queue_wait_s
from runner.worker.timing.gpu import make_calls
from runner.worker.torch_internals import HostEvent, host_events

_COMPREHENSION = re.compile(r"\.<locals>(\.<(listcomp|setcomp|dictcomp|genexpr)>)+$")
_TRACED_FRAME = re.compile(r"(.*)\((\d+)\): (.*)")  # file, line and name
_BUILTIN = re.compile(r"<(?:built-in \w+ (?:[\w.]+\.)?|method ')(\w+)")
_NO_TENSORS = ("", "Scalar", "ScalarList", "GenericList")
_MOST_TENSORS = 8
LEAST_KEPT = 0.1  # of a time, where the profiler's cost seems to be all of it
_EMPTY_CALLS = 100


class Function(NamedTuple):
    """A Python function. Its comprehensions count as a part of it."""

    name: str
    file: str
    line: int

    @property
    def is_users(self) -> bool:
        return not (is_kernrigs(self.file) or _is_library(self.file))


class Place(NamedTuple):
    """Where time is spent: in an op, a kernel, a builtin or the lines of a function."""

    kind: Literal["op", "kernel", "function"]
    name: str | None = None  # None for the lines of `function`
    function: Function | None = None  # the innermost one
    caller: Function | None = None  # the innermost of the user's
    outer_op: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()


_OUTSIDE = Place("function")


@dataclass
class Cost:
    calls: float = 0
    self_us: float = 0.0


class Tally(defaultdict[Place, Cost]):
    """What each place took in one run. `n_events` is how many calls the profiler recorded.

    `waited_us` is how long the process had no core meanwhile, which is a part of some places' times.
    """

    def __init__(self) -> None:
        super().__init__(Cost)
        self.n_events = 0
        self.waited_us = 0.0

    @property
    def total_us(self) -> float:
        return sum(cost.self_us for cost in self.values())

    def add(self, place: Place, calls: float, self_us: float) -> None:
        cost = self[place]
        cost.calls += calls
        cost.self_us += self_us


class Run(NamedTuple):
    """Some calls that are profiled together, and what comes before them unseen."""

    prepare: Callable[[], None]
    timed: Timed
    calls: int


@cache
def _is_library(file: str) -> bool:
    return is_installed(file) or is_standard_library(file) or file.startswith("<frozen ") or is_cached_by_content(file)


def _nothing() -> None:
    pass


def _ended() -> None:
    """The call that shows that a profiler has seen a run to its end."""


def _recorded_run(run: Run) -> None:
    """Make a run's calls, in the frame that marks it among torch.profiler's events."""
    make_calls(run.timed, run.calls)
    _ended()


def _wait_for_cores_us(run: Run, record: Callable[[Run], None] = _recorded_run) -> float:
    """Prepare and record a run, and give how long the process waited for a core in it."""
    run.prepare()
    with collector_paused():  # as in a sample
        before_s = run_queue_wait_s()
        record(run)
        return 1e6 * max(0.0, run_queue_wait_s() - before_s)


_EMPTY_RUN = Run(_nothing, Timed(_nothing), _EMPTY_CALLS)


def _cost_per_event_us(of_empty_runs: Iterable[Tally]) -> float:
    return min(tally.total_us for tally in of_empty_runs) / _EMPTY_CALLS


def _without_cost(self_us: float, n_events: int, cost_us: float) -> float:
    return max(LEAST_KEPT * self_us, self_us - n_events * cost_us / 2)


def _builtin_name(text: str) -> str | None:
    match = _BUILTIN.match(text)
    return match[1] if match else None


def tensors_of(event: Any) -> dict[str, Any]:
    """The `shapes` and `dtypes` of the first tensors that an op gets. The dtypes within a list are not recorded."""
    tensors: list[tuple[tuple[int, ...], str]] = []
    shapes = getattr(event, "structured_input_shapes", event.shapes)()  # older versions leave lists empty
    for shape, dtype in zip(shapes, event.dtypes(), strict=False):
        if dtype == "TensorList":
            tensors += [(tuple(inner), "") for inner in shape]
        elif dtype not in _NO_TENSORS:
            tensors.append((tuple(shape), dtype_in_trace(dtype) or dtype))
    del tensors[_MOST_TENSORS:]
    return {"shapes": tuple(shape for shape, _ in tensors), "dtypes": tuple(dtype for _, dtype in tensors)}


class Functions:
    """The functions that cProfile has seen, by which torch.profiler's shorter names are understood too."""

    def __init__(self) -> None:
        self._by_code: dict[CodeType, tuple[Function, bool]] = {}
        self._codes_by_name: dict[str, list[CodeType]] = defaultdict(list)
        self.named = cache(self._named)

    def note(self, codes: Collection[CodeType]) -> None:
        new = [code for code in codes if code not in self._by_code]
        functions = {}
        # A function comes before its comprehensions, which then join it.
        for code in sorted(new, key=lambda code: (code.co_firstlineno, len(code.co_qualname))):
            name = _COMPREHENSION.sub("", code.co_qualname)
            is_whole = name == code.co_qualname
            if is_whole or (name, code.co_filename) not in functions:
                functions[name, code.co_filename] = Function(
                    name.replace(".<locals>", ""), code.co_filename, code.co_firstlineno
                )
            self._by_code[code] = functions[name, code.co_filename], is_whole
            self._codes_by_name[code.co_name].append(code)

    def of(self, code: CodeType) -> tuple[Function, bool]:
        """The function that some code belongs to, and whether to enter that code is to call the function."""
        return self._by_code[code]

    def _named(self, text: str) -> tuple[Function, bool] | None:
        """Look up a frame of torch.profiler, which has the end of a path, and the line where a generator goes on."""
        match = _TRACED_FRAME.fullmatch(text)
        if match is None:
            return None
        file, line, name = match[1], int(match[2]), match[3]
        codes = [code for code in self._codes_by_name[name] if f"/{code.co_filename}".endswith(f"/{file.lstrip('/')}")]
        earlier = [code for code in codes if code.co_firstlineno <= line]
        if not earlier:
            return Function(name, file, line), True
        return self.of(max(earlier, key=lambda code: code.co_firstlineno))


def _sole_callers(entries: Sequence[Any], functions: Functions) -> dict[object, Function]:
    """Map a library's code to the user's function that leads to it, where only one does. cProfile has no stacks."""
    callees = {entry.code: [call.code for call in entry.calls or ()] for entry in entries}
    users = {code: functions.of(code)[0] for code in callees if isinstance(code, CodeType)}
    users = {code: function for code, function in users.items() if function.is_users}
    callers: dict[object, set[Function]] = defaultdict(set)
    for code, function in users.items():
        waiting = list(callees[code])
        while waiting:
            callee = waiting.pop()
            if callee not in users and function not in callers[callee] and len(callers[callee]) < 2:
                callers[callee].add(function)
                waiting += callees.get(callee, ())
    return {code: min(leading) for code, leading in callers.items() if len(leading) == 1}


def _python_tally(run: Run, functions: Functions, cost_us: float) -> Tally:
    profiler = cProfile.Profile()
    waited_us = _wait_for_cores_us(run, lambda run: profiler.runcall(_recorded_run, run))
    entries: list[Any] = profiler.getstats()
    if not any(entry.code is _ended.__code__ for entry in entries):
        raise BadValue("the code has set a profiler of its own, in the place of cProfile")
    python_entries = [entry for entry in entries if isinstance(entry.code, CodeType)]
    functions.note([entry.code for entry in python_entries])
    callers = _sole_callers(entries, functions)
    kept = {}  # the share of each entry's time that is not the profiler's
    for entry in entries:
        n_events, self_us = entry.callcount + sum(call.callcount for call in entry.calls or ()), 1e6 * entry.inlinetime
        kept[entry.code] = _without_cost(self_us, n_events, cost_us) / self_us if self_us else 0.0
    tally = Tally()
    tally.n_events, tally.waited_us = sum(entry.callcount for entry in entries), waited_us
    for entry in python_entries:
        function, is_whole = functions.of(entry.code)
        place = Place("function", None, function, callers.get(entry.code))
        tally.add(place, entry.callcount if is_whole else 0, 1e6 * entry.inlinetime * kept[entry.code])
        for call in entry.calls or ():
            if isinstance(call.code, str):
                self_us = 1e6 * call.inlinetime * kept[call.code]
                tally.add(place._replace(name=_builtin_name(call.code)), call.callcount, self_us)
    return tally


def profile_python(runs: Iterable[Run], functions: Functions) -> list[Tally]:
    """Profile with cProfile. An op's time is in the function that called it."""
    cost_us = _cost_per_event_us(_python_tally(run, functions, 0.0) for run in repeat(_EMPTY_RUN, 3))
    return [_python_tally(run, functions, cost_us) for run in runs]


def count_ops(run: Run) -> int:
    """How many of torch's ops a run makes."""
    run.prepare()
    # torch.profiler.profile is this with a start of some seconds, in which it imports Inductor.
    with profile(use_kineto=True) as session:
        _recorded_run(run)
    return sum(not event.is_user_annotation() for event in session.kineto_results.events())


@dataclass(slots=True)
class _Span:
    """An event of one thread, with what lies directly within it."""

    event: Any
    start_ns: int
    end_ns: int
    parent: "_Span | None" = None
    children_ns: int = 0
    n_children: int = 0
    place: Place = _OUTSIDE

    @property
    def self_us(self) -> float:
        return max(0, self.end_ns - self.start_ns - self.children_ns) / 1e3


def nested(intervals: Iterable[tuple[Any, int, int]]) -> list[_Span]:
    """Nest one thread's events, each given with its start and its duration. A parent comes before its children."""
    spans = [_Span(event, start_ns, start_ns + duration_ns) for event, start_ns, duration_ns in intervals]
    spans.sort(key=lambda span: (span.start_ns, -span.end_ns))
    parent: _Span | None = None
    for span in spans:
        while parent and parent.end_ns <= span.start_ns:
            parent = parent.parent
        if parent:
            span.end_ns = min(span.end_ns, parent.end_ns)
            parent.children_ns += span.end_ns - span.start_ns
            parent.n_children += 1
        span.parent, parent = parent, span
    return spans


def _place_within(outer: Place, event: HostEvent, functions: Functions) -> tuple[Place, bool]:
    """The place of an event that lies within another, and whether it counts as a call of that place."""
    name = event.name.removeprefix("autograd::engine::evaluate_function: ")
    if event.op is not None:
        if (outer.kind, outer.name) == ("op", name):  # one overload calls another
            return outer, False
        outer_op = (outer.outer_op or outer.name) if outer.kind == "op" else None
        return Place("op", name, outer.function, outer.caller, outer_op, **tensors_of(event.op)), True
    if frame := functions.named(name):
        function, is_whole = frame
        return Place("function", None, function, function if function.is_users else outer.caller), is_whole
    builtin = _builtin_name(name)
    return Place("function", builtin, outer.function, outer.caller), builtin is not None


def _torch_tally(spans: Iterable[_Span], functions: Functions, cost_us: float) -> Tally:
    tally = Tally()
    for span in spans:
        assert span.parent is not None
        span.place, is_call = _place_within(span.parent.place, span.event, functions)
        tally.add(span.place, is_call, _without_cost(span.self_us, 1 + span.n_children, cost_us))
    return tally


def profile_torch(runs: Iterable[Run], functions: Functions) -> list[Tally]:
    """Profile with torch.profiler, which tells the ops from the Python around them, at a cost of its own for each."""
    empty_runs = [_EMPTY_RUN] * 2
    with profile(use_kineto=True, record_shapes=True, with_stack=True) as session:
        waits_us = list(map(_wait_for_cores_us, (*empty_runs, *runs)))
    events = host_events(session)
    marks = {event for event in events if event.name.endswith(f"): {_recorded_run.__name__}")}
    threads = {mark.thread for mark in marks}
    within_runs: list[list[_Span]] = []
    end_ns = 0
    for span in nested((event, event.start_ns, event.duration_ns) for event in events if event.thread in threads):
        if span.event in marks:
            within_runs.append([])
            end_ns = span.end_ns
        elif span.start_ns < end_ns:
            within_runs[-1].append(span)
    cost_us = _cost_per_event_us(_torch_tally(spans, functions, 0.0) for spans in within_runs[: len(empty_runs)])
    tallies = [_torch_tally(spans, functions, cost_us) for spans in within_runs]
    for tally, waited_us in zip(tallies, waits_us, strict=True):
        tally.waited_us = waited_us
    return tallies[len(empty_runs) :]


def profile_kernels(run: Run, recorder: Any) -> Tally | None:
    """Profile the GPU's work. None if CUPTI has lost records."""
    run.prepare()
    work, ops, is_whole = recorder.events(lambda: _recorded_run(run), with_ops=True)
    tally = Tally()
    for event in work:
        op = ops.get(event.linked_correlation_id())
        place = Place("kernel", event.name(), outer_op=op.name(), **tensors_of(op)) if op else None
        tally.add(place or Place("kernel", event.name()), 1, event.duration_ns() / 1e3)
    return None if is_whole is False else tally
