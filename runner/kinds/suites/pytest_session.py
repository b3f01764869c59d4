"""kernrig's plugins for pytest: one lists the tests that use the `benchmark` fixture, and one runs such a test."""

import contextlib
import io
import json
import os
import tempfile
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from runner.kinds.suites.constants import constants_of
from runner.kinds.suites.kind import PytestBenchmark
from runner.kinds.suites.parameters import Labels, describe_error, index_of, is_plain, told_apart
from runner.plugin import (
    AxisValue,
    BadValue,
    Call,
    CallWorkload,
    Context,
    DiscoveredCase,
    Discovery,
    Measure,
    Method,
    Skip,
    abridged,
)

# With plain assertions, tests are loaded as any module is: by content, on record, and with no rewriting in the time.
_ARGUMENTS = ("--assert=plain", "--capture=no", "--no-header", "--no-summary", "--quiet", "--color=no", "-pbenchmark")
# What a project's `addopts` may ask for that would move a test, slow it, leave it untimed, or write a report.
_OVERRULED: dict[str, object] = {
    "numprocesses": 0, "dist": "no", "forked": False, "looponfail": False, "reruns": 0, "cov_source": [],
    "usepdb": False, "trace": False, "maxfail": 0, "xmlpath": None, "htmlpath": None, "randomly_seed": 0,
    "benchmark_skip": False, "benchmark_enable": True, "benchmark_cprofile": None, "benchmark_json": None,
    "benchmark_save": None, "benchmark_autosave": None, "benchmark_compare": [], "benchmark_compare_fail": None,
}  # fmt: skip


def _uses_fixture(item: pytest.Item) -> bool:
    return "benchmark" in getattr(item, "fixturenames", ())


def _parameters(item: pytest.Item) -> dict[str, Any]:
    parameters: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters


def _path_in_file(item: pytest.Item) -> str:
    """Name a test within its file, without its parameters."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([*classes, getattr(item, "originalname", item.name)])


def _why_skipped(item: pytest.Item) -> str | None:
    """Give the reason of a mark that is sure to skip a test. A condition in text is left to the test's own run."""
    marks = [*item.iter_markers("skip")]
    marks += [mark for mark in item.iter_markers("skipif") if any(condition is True for condition in mark.args)]
    for mark in marks:
        return str(
            mark.kwargs.get("reason") or (mark.name == "skip" and next(iter(mark.args), "")) or "it is marked so"
        )
    return None


def _id_without(item: Any, named: Sequence[object]) -> str:
    """Give pytest's id of a case without the parts that stand for these values."""
    text = f"-{item.callspec.id}-"
    for value in named:
        text = text.replace(f"-{getattr(value, '__name__', value)}-", "-", 1)
    return text[1:-1] or str(item.callspec.id)


class _Session:
    """A plugin that runs pytest in this process, with the project's own configuration."""

    def __init__(self, context: Context[PytestBenchmark]) -> None:
        self._context = context
        self._source = Path(context.benchmark.source)
        self._labels = Labels(context.benchmark)
        self._errors: dict[str, str] = {}  # by the file that could not be collected
        self._skipped: dict[str, str] = {}

    def _run_pytest(self, *arguments: str) -> int:
        os.environ.pop("PYTEST_XDIST_WORKER", None)  # of a pytest that has started kernrig. It disables benchmarks.
        with tempfile.TemporaryDirectory(dir=self._context.scratch) as folder:
            own = [*_ARGUMENTS, "-o", f"cache_dir={folder}/cache", f"--basetemp={folder}/tmp"]
            own.append(f"--benchmark-storage={folder}/storage")
            return pytest.main([*arguments, *self._context.benchmark.options, *own], plugins=[self])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        vars(early_config.known_args_namespace).update(_OVERRULED)  # coverage starts this early
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        options = vars(config.option)
        options.update({name: value for name, value in _OVERRULED.items() if name in options})
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._context.reseed()  # so that a module draws the same, whichever others are collected
        report = yield
        if report.skipped:
            self._skipped[self._name_of(collector.path)] = report.longrepr[2].removeprefix("Skipped: ")
        return report

    def pytest_exception_interact(self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            self._errors[self._name_of(node.path)] = describe_error(call.excinfo.value)

    def _name_of(self, path: Path) -> str:
        return os.path.relpath(path, self._source if self._source.is_dir() else self._source.parent)

    def _test_of(self, item: pytest.Item) -> str:
        return f"{self._name_of(item.path)}::{_path_in_file(item)}" if self._source.is_dir() else _path_in_file(item)

    def _rows_of(self, items: Sequence[pytest.Item]) -> list[dict[str, AxisValue]]:
        """Label the parameters of one test's cases. pytest's id stands for those that have no names of their own."""
        labels = [{name: self._labels.of_value(value) for name, value in _parameters(item).items()} for item in items]
        unnamed = list(dict.fromkeys(name for row in labels for name, label in row.items() if label is None))
        rows = [
            {name: label for name, label in row.items() if label is not None and name not in unnamed} for row in labels
        ]
        if not unnamed and len({str(row) for row in rows}) == len(rows):
            return rows
        axis = unnamed[0] if len(unnamed) == 1 else "id"
        while axis in rows[0]:
            axis += "s"
        alike: dict[str, list[int]] = {}
        for index, row in enumerate(rows):
            alike.setdefault(str(row), []).append(index)
        for indices in alike.values():
            ids = [_id_without(items[at], [_parameters(items[at])[name] for name in rows[at]]) for at in indices]
            for index, label in zip(indices, told_apart(list(map(self._labels.of_text, ids))), strict=True):
                rows[index][axis] = label
        return rows

    def _cases_of(self, items: Sequence[pytest.Item]) -> dict[pytest.Item, DiscoveredCase]:
        by_test: dict[str, list[pytest.Item]] = {}
        for item in filter(_uses_fixture, items):
            by_test.setdefault(self._test_of(item), []).append(item)
        cases = {}
        for test, of_test in by_test.items():
            for item, row in zip(of_test, self._rows_of(of_test), strict=True):
                plain = [
                    name for name, value in _parameters(item).items() if is_plain(value) and row.get(name) == value
                ]
                location = f"{item.path}::{_path_in_file(item)}"
                cases[item] = DiscoveredCase(
                    test=test, parameters=row, plain=tuple(plain), location=location, skip=_why_skipped(item)
                )
        return cases

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        collected = list(items)  # before any plugin shuffles or deselects them, which must not change a name
        yield
        self._choose(items, self._cases_of(collected))

    def _choose(self, items: list[pytest.Item], cases: Mapping[pytest.Item, DiscoveredCase]) -> None:
        """Leave in `items` what is to run. `cases` has all that use the fixture, with those that are deselected."""
        raise NotImplementedError


class Collection(_Session):
    """The plugin that lists a suite's cases, and runs none."""

    def __init__(self, context: Context[PytestBenchmark]) -> None:
        super().__init__(context)
        self._cases: list[DiscoveredCase] = []
        self._deselected: list[str] = []

    def _choose(self, items: list[pytest.Item], cases: Mapping[pytest.Item, DiscoveredCase]) -> None:
        selected = set(items)
        self._cases = [case for item, case in cases.items() if item in selected]
        self._deselected = list(dict.fromkeys(case.test for item, case in cases.items() if item not in selected))
        items.clear()

    def discover(self) -> Discovery:
        with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.redirect_stdout(printed):
            code = self._run_pytest(str(self._source), "--continue-on-collection-errors")
        cases = self._cases + [DiscoveredCase(test=name, error=why) for name, why in self._errors.items()]
        if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not self._errors:
            cases.append(DiscoveredCase(error=f"pytest says: {' '.join(printed.getvalue().split())[-500:]}"))
        notices = [f"pytest skips {name}: {why}" for name, why in self._skipped.items()]
        if self._deselected:
            notices.append(f"pytest's options deselect {abridged(self._deselected, 3)}. See the key `options`")
        return Discovery(cases=cases, notices=notices)


@dataclass
class _Rounds:
    """The calls of `benchmark.pedantic`, each between the test's `setup` and its `teardown`."""

    target: Callable[..., object]
    given: tuple[Sequence[object], Mapping[str, object]]
    setup: Callable[[], Any] | None
    teardown: Callable[..., object] | None
    args: Sequence[object] = ()  # of the present call
    kwargs: Mapping[str, object] = field(default_factory=dict)

    def set_up(self) -> Call:
        made = self.setup() if self.setup else None
        if made and any(self.given):
            raise TypeError("`args` and `kwargs` cannot be given if `setup` returns the arguments")
        self.args, self.kwargs = made or self.given
        return Call(self.target, self.args, self.kwargs)

    def tear_down(self) -> None:
        if self.teardown:
            self.teardown(*self.args, **self.kwargs)

    def again(self) -> Call:
        self.tear_down()
        return self.set_up()


class _Fixture(BenchmarkFixture):
    """pytest-benchmark's fixture, with kernrig's measurement as its only round.

    The test gets the result of one more call, and goes on to its assertions.
    """

    context: Context[PytestBenchmark]
    measure: Measure
    test_file: str

    def __call__(self, function_to_benchmark: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self.pedantic(function_to_benchmark, args, kwargs)

    def pedantic(
        self,
        target: Callable[..., object],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        setup: Callable[[], Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        rounds: int = 1,
        warmup_rounds: int = 0,
        iterations: int = 1,
    ) -> object:
        times_us: list[float] = []

        def measured() -> object:
            calls = _Rounds(target, (args, kwargs or {}), setup, teardown)
            first = replace(calls.set_up(), constants=constants_of(target, self.test_file))
            workload = CallWorkload(self.context, first, calls.again if setup or teardown else None)
            times_us.extend(self.measure(workload))
            result = workload.result()
            calls.tear_down()
            return result

        result = super().pedantic(measured)  # type: ignore[no-untyped-call]
        if times_us and self.stats is not None:  # for a test that reads them
            self.stats.stats.data[:] = [time_us / 1e6 for time_us in times_us]
        return result


class TestRun(_Session):
    """The plugin that runs the test of one case."""

    def __init__(self, context: Context[PytestBenchmark], measure: Measure) -> None:
        super().__init__(context)
        assert context.discovered is not None
        self._wanted = context.discovered
        self._measure = measure
        self._fixture: _Fixture | None = None
        self._stopped_by: BaseException | None = None

    def _choose(self, items: list[pytest.Item], cases: Mapping[pytest.Item, DiscoveredCase]) -> None:
        items.clear()
        try:
            items.append(list(cases)[index_of(self._wanted, list(cases.values()))])
        except BadValue as error:
            self._stopped_by = error
        else:
            _parameters(items[0]).update(self._wanted.overrides)
        self._context.reseed()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        value = yield
        if type(value) is BenchmarkFixture:
            value.__class__ = _Fixture  # in place, since pytest has already kept it for whoever asks
            assert isinstance(value, _Fixture)
            value.context, value.measure, self._fixture = self._context, self._measure, value
            value.test_file = str(request.path)
        return value

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if report.failed and (self._stopped_by is None or isinstance(self._stopped_by, Skip)):
            self._stopped_by = _with_statement(error) if error else BadValue(report.longreprtext)
        elif report.skipped and self._stopped_by is None:
            why = f"it fails as expected: {report.wasxfail}" if hasattr(report, "wasxfail") else report.longrepr[2]
            self._stopped_by = Skip(why.removeprefix("Skipped: ").rstrip(": "))
        return report

    def run(self) -> Method:
        code = self._run_pytest(self._wanted.location)
        for name, why in self._errors.items():
            raise BadValue(f"{name} cannot be collected: {why}")
        if self._stopped_by:
            raise self._stopped_by
        if code != pytest.ExitCode.OK:
            raise BadValue(f"pytest ended with the exit code {int(code)}. The log has its output")
        fixture = self._fixture
        notes = {"test_group": fixture.group, "extra_info": fixture.extra_info} if fixture else {}
        text = json.dumps({name: note for name, note in notes.items() if note}, default=str, skipkeys=True)
        method: Method = json.loads(text, parse_constant=str)
        return method


def _with_statement(error: BaseException) -> BaseException:
    """Give an assertion that has no message its own line as one."""
    if isinstance(error, AssertionError) and not error.args:
        error.args = (traceback.extract_tb(error.__traceback__)[-1].line,)
    return error
