"""What code a run has measured. A result of other code than the run began with is no result."""

import os
import threading
from collections.abc import Sequence

from runner.config.benchmark import Benchmark
from runner.plan.sources import files_of, hash_file
from runner.protocol import LoadedCode
from runner.results.writer import RunWriter


class Ledger:
    def __init__(self, writer: RunWriter, first_seen: dict[str, str]) -> None:
        """`first_seen` has the hashes of files, and is shared by all the jobs of a command."""
        self._writer, self._first_seen = writer, first_seen
        self._loaded = dict(writer.info.loaded)
        self._packages = dict(writer.info.environment.get("packages", {}))
        self._compiled: dict[int, list[str]] = {}
        self._stamps: dict[str, object] = {}  # of files whose contents were right when they last had this
        self._lock = threading.Lock()
        for path, digest in {**writer.info.sources, **self._loaded}.items():
            if digest != "missing":  # it may exist on the workers' hosts alone
                first_seen.setdefault(path, digest)

    def _is_edited(self, path: str) -> bool:
        try:
            found = os.stat(path)
        except OSError:
            return path in self._first_seen
        stamp = (found.st_ino, found.st_size, found.st_ctime_ns)
        if self._stamps.get(path) != stamp and self._first_seen.setdefault(path, digest := hash_file(path)) != digest:
            return True
        self._stamps[path] = stamp
        return False

    def admit(self, benchmark: Benchmark, reports: Sequence[LoadedCode]) -> list[str]:
        """Note what a case's workers have loaded. Gives the files that were not as the run began with them."""
        with self._lock:
            if id(benchmark) not in self._compiled:  # these are read anew for each case
                self._compiled[id(benchmark)] = [str(path) for path in files_of(benchmark) if path.suffix != ".py"]
            changed = list(filter(self._is_edited, self._compiled[id(benchmark)]))
            for report in reports:
                self._packages |= report.packages
                for path, digest in report.files.items():
                    if path in report.new and path not in self._first_seen:
                        continue
                    if self._first_seen.setdefault(path, digest) == digest:
                        self._loaded[path] = digest
                    else:
                        changed.append(path)
            return sorted(set(changed))

    def store(self) -> None:
        with self._lock:
            loaded, packages = dict(sorted(self._loaded.items())), dict(sorted(self._packages.items()))
        info = self._writer.info
        if (loaded, packages) != (info.loaded, info.environment.get("packages", {})):
            self._writer.update(loaded=loaded, environment={**info.environment, "packages": packages})
