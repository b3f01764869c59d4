"""Every metric that a result can have is in the table of metrics, and so in the manual."""

import ast
import re
from pathlib import Path

import pytest

from runner.metrics import METRICS, is_metric
from runner.results.fit import FIT_METRICS

ROOT = Path(__file__).parents[1]
UNIT = re.compile(r"[a-z]+(_[a-z0-9]+)*_(us|pct|gb_s|per_s|bytes|mhz|w|c)")
# These have a unit too, but are counters, figures of a traced op, an axis, or a key of another record.
NOT_METRICS = {"dram_read_bytes", "dram_write_bytes", "max_us", "median_us", "latest_us", "duration_us", "sum_us"}


def test_every_metric_has_a_meaning():
    assert [name for name, metric in METRICS.items() if not metric.meaning.endswith(".")] == []


def test_every_name_with_a_unit_in_the_source_is_a_metric_or_a_field():
    """This also sees the metrics that only a GPU or a profiler gives."""
    paths = set((ROOT / "runner").rglob("*.py")) - {ROOT / "runner/metrics.py"}
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
    fields = {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    names = {node.value for node in nodes if isinstance(node, ast.Constant) and UNIT.fullmatch(str(node.value))}
    assert {"power_w", "host_time_us", "kernel_time_us"} <= names
    assert names - {*METRICS, *FIT_METRICS, *fields} == NOT_METRICS


@pytest.mark.slow
def test_what_the_cpu_measures_is_in_the_table(kernrig):
    kernrig.write(
        "all.yaml",
        """
        measure: {warmup: 1, budget: 10ms, peak_tflops: 1000, peak_gb_s: 100000}
        bench:
          sum:
            kind: python
            call: torch.add
            tensors: {a: {shape: [64]}}
            args: [a, a]
            work: {bytes: 512, flops: 64, items: 64}
            check: {expect: {result: a + a}}
            variants: {first: {}, second: {}}
          soak: {kind: python, call: time.time, measure: {duration: 1s}}
          hidden: {kind: collective, op: all_reduce, size: 1KiB, beside: clock}
          clock: {kind: python, call: time.time}
          link: {kind: collective, op: sendrecv, size: 1KiB, pairs: ranks}
        """,
    )
    kernrig("all.yaml", "mlflow.enabled=false")
    names = {name for result in kernrig.results() for name in result["metrics"]}
    assert {"speedup", "roofline_pct", "error_max", "windows", "overlap_pct", "forward_gb_s"} <= names
    assert [name for name in names if not is_metric(name)] == []
