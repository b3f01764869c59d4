"""A long build shows that it is alive where there is no terminal."""

import queue
import threading

import pytest

from runner.cli import terminal
from runner.errors import ConfigError
from runner.runs import preflight
from runner.runs.finished import Listener
from tests.planning import jobs, machine


class SlowFleet:
    """Builds for as long as it takes two lines to appear, and then fails."""

    def __init__(self, lines):
        self.lines, self.seen = lines, []

    def share(self, job):
        pass

    def survey(self, benchmark):
        return [machine()]

    def build(self, sources, runtime, on_built):
        self.seen += [self.lines.get(timeout=60) for _ in range(2)]
        raise ConfigError("the compiler hung")


def test_lines_come_while_no_build_ends_and_stop_with_the_builds(monkeypatch):
    fleet, threads = SlowFleet(queue.Queue()), set(threading.enumerate())
    monkeypatch.setattr(terminal, "_ALIVE_S", 0.01)
    monkeypatch.setattr(terminal, "notice", fleet.lines.put)
    with pytest.raises(ConfigError, match="hung"):
        preflight.plan_jobs(fleet, jobs("bench=saxpy"), terminal.Terminal())
    assert [line.partition(" after ")[0] for line in fleet.seen] == ["building: 0 of 1 done"] * 2
    assert set(threading.enumerate()) <= threads


def test_a_source_that_hangs_the_compiler_is_found_among_the_others(tmp_path):
    class Fleet(SlowFleet):
        surveys = ()

        def build(self, sources, runtime, on_built):
            self.seen.append(len(sources))
            raise ConfigError(f"the compiler hung over {len(sources)}")

    for name in "ab":
        (tmp_path / f"{name}.cu").write_text("__global__ void k() {}")
    config = tmp_path / "b.yaml"
    config.write_text("{kind: cuda, entry: k, launch: {grid: 1, block: 1}, variants: {tries: {source: '*.cu'}}}")
    (cases,) = preflight.plan_jobs(fleet := Fleet(None), jobs(config), Listener())
    assert fleet.seen == [2, 1, 1]
    assert ["hung over 1" in case.fault.reason for case in cases] == [True, True]
