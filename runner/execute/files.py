"""One case's logs, traces and profiler reports, put in the run's folder."""

import contextlib
import json
import shutil
from pathlib import Path

from runner.execute.profilers import ELSEWHERE_SUFFIX, REPORT_STEM
from runner.results.records import Metrics
from runner.results.writer import append_log, write_atomically, writing


class CaseFiles:
    def __init__(self, folder: Path, stem: str) -> None:
        self.folder = folder
        self.stem = stem
        self.logs: dict[int, str] = {}
        self.kept: list[tuple[int, str]] = []

    def log(self, rank: int, text: str) -> None:
        append_log(self.folder / self.logs.setdefault(rank, f"logs/{self.stem}.rank{rank}.log"), text)

    def keep(self, rank: int, path: Path) -> None:
        name = f"traces/{self.stem}.rank{rank}.{path.name}"
        with writing(self.folder / name):
            (self.folder / name).parent.mkdir(exist_ok=True)
            shutil.move(path, self.folder / name)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
        self.kept.append((rank, name))

    def has_report(self, rank: int) -> bool:
        reports = (name for owner, name in self.kept if owner == rank and f".rank{rank}.{REPORT_STEM}" in name)
        return any(
            (self.folder / name).stat().st_size for name in reports if name.endswith(("rep", f"rep{ELSEWHERE_SUFFIX}"))
        )

    def keep_windows(self, windows: list[Metrics]) -> None:
        name = f"logs/{self.stem}.windows.json"
        write_atomically(self.folder / name, json.dumps(windows))
        if (0, name) not in self.kept:
            self.kept.append((0, name))

    @property
    def traces(self) -> list[str]:
        return [name for _, name in sorted(self.kept) if name.endswith(".trace.json")]

    @property
    def others(self) -> list[str]:
        logs = [self.logs[rank] for rank in sorted(self.logs)]
        return [*logs, *(name for _, name in sorted(self.kept) if not name.endswith(".trace.json"))]
