"""One JSON file with the card, and with the outcome, figures and raw samples of each GPU test."""

import json
import socket
from pathlib import Path

import pytest

from tests.support.shipped import ROOT


class GpuRecord:
    """A plugin of pytest. It writes after each test, so that a run which is cut short keeps what it has."""

    def __init__(self, path, is_mock):
        self._path, self._is_mock = Path(path), is_mock
        self._machine, self._folder, self._seen, self._tests = None, None, set(), {}

    def begin(self, machine, folder):
        """`folder` is where the tests' runs will lie."""
        gpus = [{name: value for name, value in gpu.items() if name != "uuid"} for gpu in machine["gpus"]]
        self._machine, self._folder = {"cpu": machine["cpu"], "versions": machine["versions"], "gpus": gpus}, folder

    def _new_results(self):
        for path in sorted({*self._folder.rglob("results.jsonl")} - self._seen):
            self._seen.add(path)
            for result in map(json.loads, path.read_text().splitlines()):
                samples = result["samples_file"] and json.loads((path.parent / result["samples_file"]).read_text())
                ranks = [{**rank, "host": "host"} for rank in result["ranks"]]
                yield {**result, "host": "host", "ranks": ranks, "samples": samples}

    def _write(self):
        text = json.dumps({"mock": self._is_mock, "machine": self._machine, "tests": self._tests})
        for own, neutral in ((self._folder, "RUNS"), (ROOT, "."), (f" {socket.gethostname()}:", " host:")):
            text = text.replace(str(own), neutral)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.with_suffix(".part").write_text(text)
        self._path.with_suffix(".part").replace(self._path)

    @pytest.hookimpl
    def pytest_runtest_logreport(self, report):
        if self._machine is None or "gpu" not in report.keywords:
            return
        test = self._tests.setdefault(report.nodeid, {"outcome": "passed", "seconds": 0})
        test["seconds"] = round(test["seconds"] + report.duration, 2)
        if not report.passed:
            test |= {"outcome": report.outcome, "reason": report.longreprtext[-4000:]}
        if report.when == "teardown":
            test |= {"figures": dict(report.user_properties), "results": list(self._new_results())}
            self._write()

    @pytest.hookimpl
    def pytest_terminal_summary(self, terminalreporter):
        if self._tests:
            terminalreporter.write_line(f"The card, the figures and the samples are in {self._path}")
