"""The worker's half of the `asv` kind. asv-runner finds each benchmark and sets it up, and kernrig times it."""

import contextlib
import importlib
import importlib.util
import inspect
import itertools
import pickle
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from runner.kinds.suites import asv_internals
from runner.kinds.suites.constants import constants_of
from runner.kinds.suites.kind import AsvBenchmark
from runner.kinds.suites.parameters import Labels, describe_error, index_of, is_plain, require_extra, told_apart
from runner.plugin import (
    AxisValue,
    BadValue,
    Call,
    CallWorkload,
    Context,
    DiscoveredCase,
    Discovery,
    Measure,
    Skip,
    abridged,
)


def _is_asvs(finder: object) -> bool:
    return type(finder).__module__.startswith("asv_runner.")


class _Suite:
    """An asv suite, whose top folder is imported as a package of that name."""

    def __init__(self, context: Context[AsvBenchmark]) -> None:
        self._context = context
        self._labels = Labels(context.benchmark)
        source = self.root = Path(context.benchmark.source)
        while (self.root.parent / "__init__.py").is_file() and self.root.parent != self.root:
            self.root = self.root.parent
        self.module = ".".join(source.relative_to(self.root.parent).with_suffix("").parts)
        context.begin_imports()

    def import_module(self, name: str) -> Any:
        """Import a module of the suite, with the same random numbers whichever others have been imported."""
        self._context.reseed()
        top = name.partition(".")[0]
        spec = PathFinder.find_spec(top, [str(self.root.parent)])
        if spec is None or top in sys.stdlib_module_names:
            raise BadValue(f"{self.root} cannot be imported as '{top}'. Rename it")
        if top not in sys.modules:
            sys.modules[top] = importlib.util.module_from_spec(spec)
            if spec.loader:
                spec.loader.exec_module(sys.modules[top])
        elif getattr(sys.modules[top], "__file__", None) != spec.origin:
            raise BadValue(f"{self.root} cannot be imported, since the name '{top}' is taken. Rename it")
        return importlib.import_module(name)

    def failures(self, name: str) -> Iterator[DiscoveredCase]:
        """Import a module and all below it, and yield a case for each that cannot be imported."""
        try:
            module = self.import_module(name)
        except Exception as error:
            yield DiscoveredCase(test=name.partition(".")[2], error=describe_error(error))
            return
        for inner in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
            yield from self.failures(inner.name)

    def _label(self, value: Any, shown: str, index: int) -> AxisValue:
        """Label a value by its name, or by the repr that asv shows, or else by its type and its place in the list."""
        if (label := self._labels.of_value(value)) is not None:
            return label
        if isinstance(value, str) or re.fullmatch(r"[^<{\n]{1,48}", shown):  # a set has no fixed order
            return self._labels.of_text(value if isinstance(value, str) else shown)
        return f"{type(value).__name__}{index}"

    def cases_of(self, benchmark: Any) -> list[tuple[DiscoveredCase, dict[str, Any]]]:
        """List a benchmark's cases, each with the values of its parameters."""
        names = list(map(str, told_apart(benchmark.param_names)))
        columns = []
        for values, reprs in zip(asv_internals.parameter_values(benchmark), benchmark.params, strict=True):
            labels = told_apart(
                [self._label(*pair, index) for index, pair in enumerate(zip(values, reprs, strict=True))]
            )
            columns.append(list(zip(labels, values, strict=True)))
        timeout_s = benchmark.timeout and benchmark.timeout + (benchmark.setup_cache_timeout or 0)
        cases = []
        for cells in itertools.product(*columns):
            row = dict(zip(names, cells, strict=True))
            case = DiscoveredCase(
                test=benchmark.name,
                parameters={name: label for name, (label, _) in row.items()},
                plain=tuple(name for name, (label, value) in row.items() if is_plain(value) and label == value),
                timeout_s=timeout_s,
            )
            cases.append((case, {name: value for name, (_, value) in row.items()}))
        return cases

    def benchmark(self, name: str) -> Any:
        """Find one benchmark, and import no more of the suite than that takes."""
        from asv_runner.discovery import disc_benchmarks, get_benchmark_from_name

        parts = name.split(".")
        for inner in (parts[:-1], parts[:-2]):
            if self.root.is_dir() and inner and self.root.joinpath(*inner).with_suffix(".py").is_file():
                self.import_module(".".join([self.root.name, *inner]))
                try:
                    with contextlib.suppress(ValueError):  # it has a name of its own choosing
                        return get_benchmark_from_name(str(self.root), name)
                finally:  # the finder that it adds is needless now, and breaks callers that pass it no `target`
                    sys.meta_path[:] = [finder for finder in sys.meta_path if not _is_asvs(finder)]
        list(self.failures(self.module))
        for benchmark in disc_benchmarks(self.module, ignore_import_errors=True):
            if benchmark.name == name:
                return benchmark
        raise BadValue("a new process does not find this benchmark")


def discover(context: Context[AsvBenchmark]) -> Discovery:
    """List the `time_*` benchmarks, and name the others."""
    require_extra("asv", "asv_runner")
    suite = _Suite(context)
    from asv_runner.benchmarks.time import TimeBenchmark
    from asv_runner.discovery import disc_benchmarks

    cases, left_out = list(suite.failures(suite.module)), []
    if cases and not cases[0].test:
        return Discovery(cases=cases)
    by_name = {benchmark.name: benchmark for benchmark in disc_benchmarks(suite.module, ignore_import_errors=True)}
    for name, benchmark in by_name.items():
        if type(benchmark) is TimeBenchmark:  # timeraw_ has a subclass
            cases += [case for case, _ in suite.cases_of(benchmark)]
        else:
            left_out.append(name)
    notices = [f"only `time_*` benchmarks are timed, which leaves out {abridged(left_out, 12)}"] if left_out else []
    return Discovery(cases=cases, notices=notices)


def _set_up(benchmark: Any) -> None:
    if benchmark.do_setup():
        raise Skip("the suite skips these parameters, or its `setup` raises NotImplementedError")


def run(context: Context[AsvBenchmark], measure: Measure) -> None:
    """Set one benchmark up and measure it, in an empty folder as asv does."""
    wanted, suite = context.discovered, _Suite(context)
    assert wanted is not None
    from asv_runner.benchmarks.mark import SkipNotImplemented

    benchmark = suite.benchmark(wanted.test)
    cases = suite.cases_of(benchmark)
    values = list((cases[index_of(wanted, [case for case, _ in cases])][1] | wanted.overrides).values())
    asv_internals.choose_values(benchmark, values)

    with tempfile.TemporaryDirectory(dir=context.scratch) as folder, contextlib.chdir(folder):
        if benchmark.setup_cache_key is not None:
            context.reseed()
            # asv makes it in another process: on another instance, and handed over as a pickle.
            cache = pickle.loads(pickle.dumps(suite.benchmark(wanted.test).do_setup_cache()))
            benchmark.set_cache(cache)
            values = values if cache is None else [cache, *values]
        file = inspect.getfile(inspect.unwrap(benchmark.func))
        call = Call(benchmark.func, values, constants=constants_of(benchmark.func, file))

        def set_up_again() -> Call:
            benchmark.do_teardown()
            _set_up(benchmark)
            return call

        context.reseed()
        _set_up(benchmark)
        again = set_up_again if asv_internals.has_set_up(benchmark) else None
        try:
            measure(CallWorkload(context, call, again))
        except SkipNotImplemented as skipped:
            raise Skip(str(skipped)) from None
        finally:
            benchmark.do_teardown()
