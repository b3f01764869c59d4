"""The supervisor's half of the `pytest` and `asv` kinds: their keys, and the files of a suite."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field

from runner.plugin import Folder, Kind, Listed, Problems, TensorBenchmark, Text

_PYTEST_FILES = ("conftest.py", "pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def project_of(source: Path) -> Path | None:
    """The top of the repository that holds a suite."""
    return next((folder for folder in (source, *source.parents) if (folder / ".git").exists()), None)


class SuiteBenchmark(TensorBenchmark):
    """The keys of a suite. It makes its own arguments, so of a TensorBenchmark's keys it has `reset` and `work`."""

    discovers = True

    source: Folder

    def why_no_reset(self, name: str) -> str | None:
        return None  # only a worker knows what a test reaches

    def problems(self) -> Problems:
        if not os.path.exists(self.source):
            yield ("source",), f"there is no file or folder {self.source}"
        elif not os.path.isdir(self.source) and not self.source.endswith(".py"):
            yield ("source",), "it must be a Python file or a folder"
        for key in ("tensors", "args", "points"):
            if getattr(self, key):
                yield (key,), f"the suite makes its own arguments and cases, so it takes no `{key}`"
        if self.check and self.check.enabled:
            yield ("check",), "a suite is checked by its own assertions, so it takes no `check`"
        if not (self.tensors or self.check):
            yield from super().problems()


class PytestBenchmark(SuiteBenchmark):
    source: Folder = Field(description="A file or a folder of tests. Those that use the `benchmark` fixture are timed.")
    options: Annotated[list[Text], Listed] = Field(
        default=[], description="More arguments for pytest, such as `[-m, slow]` or an option of a conftest.py."
    )


class AsvBenchmark(SuiteBenchmark):
    source: Folder = Field(description="The folder of an asv suite, or one file. Its `time_*` benchmarks are timed.")


Suite = TypeVar("Suite", bound=SuiteBenchmark)


def _python_files(source: Path) -> Iterator[Path]:
    """Yield a suite's Python files. Hidden folders and virtual environments are not part of it."""
    if source.is_file():
        yield source
    for folder, inner, names in os.walk(source):
        inner[:] = sorted(
            name for name in inner if not name.startswith(".") and not Path(folder, name, "pyvenv.cfg").exists()
        )
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


class SuiteKind(Kind[Suite]):
    calls_back = True
    read_from_above: tuple[str, ...] = ("__init__.py",)  # the files that bear on a suite from the folders that hold it

    def files(self, benchmark: Suite) -> list[Path]:
        source = Path(benchmark.source)
        top = project_of(source) or Path(os.path.commonpath([source, benchmark.folder or source]))
        folders = [folder for folder in (source, *source.parents) if folder.is_relative_to(top)]
        above = [folder / name for folder in folders for name in self.read_from_above]
        return list(dict.fromkeys([*_python_files(source), *filter(os.path.isfile, above)]))


class PytestKind(SuiteKind[PytestBenchmark]):
    spec = PytestBenchmark
    discoverer = "runner.kinds.suites.pytest_worker:discover"
    builder = "runner.kinds.suites.pytest_worker:run"
    read_from_above = ("__init__.py", *_PYTEST_FILES)


class AsvKind(SuiteKind[AsvBenchmark]):
    spec = AsvBenchmark
    discoverer = "runner.kinds.suites.asv_worker:discover"
    builder = "runner.kinds.suites.asv_worker:run"
