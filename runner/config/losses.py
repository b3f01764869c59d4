"""What a benchmark sets to no effect. It still runs, and the user is told."""

from collections.abc import Iterator

from runner.config.axes import identity, read_value, row_identity
from runner.config.benchmark import Benchmark
from runner.config.fields import as_list
from runner.config.reader import KeyPath
from runner.config.tensors import TensorBenchmark
from runner.dtypes import DTYPES
from runner.units import AxisValue, is_range

_MAX_REPEATS_TOLD = 10


def find_losses(benchmark: Benchmark) -> Iterator[tuple[KeyPath, str]]:
    yield from benchmark.losses()
    keys = benchmark.active_keys
    for name, spec in benchmark.axes.items():
        labels: dict[tuple[bool, AxisValue], str] = {}
        for written in as_list(spec) if isinstance(spec, list) else ():
            if not is_range(written):
                value = read_value(name, written, keys)
                if (first := labels.setdefault(identity(value), value.label)) != value.label:
                    yield ("axes", name), f"{first} and {value.label} are one number, so they are one case"
    rows: dict[object, int] = {}
    firsts = (rows.setdefault(row_identity(row, keys), number) for number, row in enumerate(benchmark.points, 1))
    repeats = [(number, first) for number, first in enumerate(firsts, 1) if first != number]
    for number, earlier in repeats[:_MAX_REPEATS_TOLD]:
        yield ("points",), f"row {number} has the values of row {earlier}, so they are one case"
    if len(repeats) > _MAX_REPEATS_TOLD:
        yield ("points",), f"{len(repeats):,} rows in all repeat an earlier one"
    for name, tensor in benchmark.tensors.items() if isinstance(benchmark, TensorBenchmark) else ():
        is_float = (
            "dtype" not in benchmark.axis_names
            if tensor.dtype is None
            else "float" in str(DTYPES.get(str(tensor.dtype)))
        )
        if is_float and tensor.high is not None and tensor.fill is None and tensor.low is None:
            yield ("tensors", name, "high"), "`high` alone gives whole numbers. For fractions, add fill: uniform"
        if tensor.high is not None and tensor.fill not in (None, "randint", "uniform"):
            yield ("tensors", name, "high"), f"`high` does nothing with fill: {tensor.fill}"
