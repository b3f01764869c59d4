"""The rule of a capture, on generated calls: the config replays each op with the arguments that it had."""

import math
import tempfile
from collections import Counter
from operator import attrgetter
from pathlib import Path

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.draft.capture.config import write_config
from runner.plan.shapes import derive_names
from runner.results.captured import Capture
from runner.runs.capture import CapturedCase
from runner.worker.capture.describing import Describing
from runner.worker.capture.origins import Origins
from runner.worker.capture.recording import Clock
from runner.worker.context import Context
from runner.worker.device import Timed
from runner.worker.distributed import ProcessGroups
from runner.worker.inputs.tensors import Inputs
from runner.worker.timing.cpu import CpuDevice
from tests.planning import plan

aten = torch.ops.aten
NUMBERS = st.sampled_from([0, 1, 1.0, -2.0, 0.5, 1e-30, -3e38, True, math.inf, -math.inf, math.nan])
FLOATS = st.sampled_from([torch.float32, torch.float64, torch.bfloat16])
DTYPES = FLOATS | st.sampled_from([torch.int64, torch.int32, torch.bool])
SHAPES = st.lists(st.integers(1, 4), max_size=4)


@st.composite
def tensors(draw, shape, dtype, may_overlap=True):
    """A tensor whose dimensions lie in any order, with gaps, repeats or overlaps."""
    strides, reach = [0] * len(shape), 1
    for dimension in draw(st.permutations(range(len(shape)))):
        strides[dimension] = reach = reach * draw(st.sampled_from([1, 1, 2]))
        reach *= shape[dimension]
    if may_overlap and shape and draw(st.booleans()):
        strides[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(0, 1))
    values = torch.randn(2 * reach + 4, generator=torch.Generator().manual_seed(draw(st.integers(0, 3))))
    return (values if dtype.is_floating_point else (values > 0)).to(dtype).as_strided(shape, strides)


@st.composite
def op_calls(draw):
    shape, dtype, real = draw(SHAPES), draw(DTYPES), draw(FLOATS)
    x, y = (draw(tensors(shape, dtype)) for _ in "xy")
    z, target = draw(tensors(shape, real)), draw(tensors(shape, real, may_overlap=False))
    rows = draw(tensors([2, 3], real))
    optional = draw(st.none() | tensors([3], real))
    choices = [
        (aten.mul.Tensor, (x, draw(st.sampled_from([x, y]))), {}),
        (aten.mul.Tensor, (z, draw(NUMBERS)), {}),
        (aten.mul_.Tensor, (target, z), {}),
        (aten.neg.out, (z,), {"out": target}),
        (aten.masked_fill.Scalar, (z, draw(tensors(shape, torch.bool)), draw(NUMBERS)), {}),
        (aten.stack.default, ([x, y, x][: draw(st.integers(1, 3))],), {}),
        (aten.gelu.default, (z,), draw(st.sampled_from([{}, {"approximate": "tanh"}]))),
        (aten.sum.default, (x,), draw(st.sampled_from([{}, {"dtype": torch.float64}]))),
        (aten.clone.default, (x,), draw(st.sampled_from([{}, {"memory_format": torch.contiguous_format}]))),
        (aten.index_select.default, (rows, 0, draw(tensors([draw(st.integers(1, 3))], torch.int64))), {}),
        (aten.native_layer_norm.default, (rows, [3], optional, None, draw(st.sampled_from([1e-5, 1.0]))), {}),
    ]
    return choices[draw(st.integers(0, len(choices) - 1))]


class Seen(TorchDispatchMode):
    """Each op's call as text, which tells 1 from 1.0, and one tensor that is given twice from two."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        numbers = {}

        def spelt(value):
            if isinstance(value, torch.Tensor):
                return numbers.setdefault(value.data_ptr(), len(numbers)), value.shape, value.stride(), value.dtype
            return [spelt(item) for item in value] if isinstance(value, list | tuple) else value

        self.calls[repr((op, spelt(args), spelt(sorted((kwargs or {}).items()))))] += 1
        return op(*args, **(kwargs or {}))


def context_of(case):
    return Context(case.benchmark, derive_names(case.benchmark, case.values), 0, CpuDevice(), ProcessGroups())


@settings(max_examples=20, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(op_calls(), min_size=1, max_size=12))
def test_the_config_makes_the_same_calls(calls):
    def code():
        for op, args, kwargs in [*calls, calls[0]]:
            op(*args, **kwargs)

    with tempfile.TemporaryDirectory() as folder:
        (whole := Path(folder, "model.yaml")).write_text("{kind: python, call: time.time}")
        (job,), (case,) = Jobs(Request(whole)).expand(), plan(whole)
        with (context := context_of(case)).exits:
            recording = Describing(context, Clock(context), [], Origins([]))
            recording.make(Timed(code))
        counts = Counter(call.note for call in recording.ops)
        described = [call.model_copy(update={"calls": count, "time_us": 1}) for call, count in counts.items()]
        captured = CapturedCase(job, case, Capture(time_us=1, calls=described), recording.saved)
        write_config(captured, path := Path(folder, "ops.yaml"), 1)

        with Seen() as wanted:
            code()
        replayed = Seen()
        for part in plan(path)[1:]:
            args, kwargs = Inputs(context_of(part), part.benchmark.kwargs).arguments()
            function = attrgetter(part.benchmark.call.removeprefix("torch."))(torch)
            with replayed:
                for _ in range(part.values["calls"]):
                    function(*args, **kwargs)
        assert replayed.calls == wanted.calls, path.read_text()
