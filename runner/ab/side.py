"""A side of a comparison: its job, and the directory that its files come from."""

from dataclasses import dataclass, field
from pathlib import Path

from runner.ab.working_tree import WorkingTree
from runner.config.job import Job
from runner.results.writer import RunWriter, append_log

VariantName = tuple[str, str | None]  # a benchmark's name, and the label of its variant


@dataclass(eq=False)
class Directory:
    """A checkout of a revision, or a folder of the user's. Files are known by their names in it."""

    path: Path
    names: set[str]  # the side's own files, before any build
    working_tree: WorkingTree | None = None  # which a checkout stands in for
    copies: dict[str, int] = field(default_factory=dict)  # of the working tree's untracked files, with their times
    lent: set[str] = field(default_factory=set)  # what the config needs and the revision lacks
    build_log: Path | None = None
    is_reused: bool = False  # the build is one from the cache


@dataclass(frozen=True)
class Side:
    """One side of a comparison. A side that is no revision has only a job."""

    job: Job
    directory: Directory | None = None
    defined: frozenset[VariantName] | None = None  # by the revision's own YAML, if it has one that can be read
    configs: frozenset[str] = frozenset()  # the names of the YAML files and tables
    redefined: tuple[str, ...] = ()  # the benchmarks that it takes from its own YAML
    remark: str | None = None  # for each verdict

    def store_build_log(self, writer: RunWriter) -> None:
        if log := self.directory and self.directory.build_log:
            append_log(writer.path / "logs" / "build.log", log.read_text(encoding="utf-8"))
