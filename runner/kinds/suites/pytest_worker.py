"""The worker's half of the `pytest` kind. pytest is imported only once the case's own code can be."""

from runner.kinds.suites.kind import PytestBenchmark
from runner.kinds.suites.parameters import require_extra
from runner.plugin import Context, Discovery, Measure, Method


def discover(context: Context[PytestBenchmark]) -> Discovery:
    """Collect the tests that use the `benchmark` fixture."""
    require_extra("pytest", "pytest", "pytest_benchmark")
    context.begin_imports()
    from runner.kinds.suites.pytest_session import Collection

    return Collection(context).discover()


def run(context: Context[PytestBenchmark], measure: Measure) -> Method:
    """Run one test, whose call of the fixture is measured."""
    context.begin_imports()
    from runner.kinds.suites.pytest_session import TestRun

    return TestRun(context, measure).run()
