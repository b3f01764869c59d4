"""The keys of a kind that calls code on tensors."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from runner.config.benchmark import Benchmark, Problems, Uses
from runner.config.fields import (
    DataFile,
    Expression,
    Fill,
    Flag,
    Layout,
    Listed,
    Text,
    choice,
)
from runner.config.reader import KeyPath
from runner.config.settings import Model
from runner.errors import suggest


class Tensor(Model):
    shape: Expression = Field(
        default=None,
        description="Its sizes, such as `[m, n]` or `x.shape`. It is required, unless the tensor has `value` or "
        "`file`.",
    )
    dtype: Expression = Field(
        default=None, description="The type of its elements. By default it is the `dtype` axis, or else float32."
    )
    requires_grad: Flag | None = Field(
        default=None,
        description="Whether it gets a gradient. Under `autograd` every floating input gets one, unless some tensor "
        "has `true` here.",
    )
    fill: Fill | None = Field(
        default=None,
        description="Its values: `normal`, `randint`, `uniform`, `zeros`, `ones`, `arange`, `randperm` or a number. "
        "`output` marks a tensor that the code must write. By default floats are `normal` and integers "
        "`randint`.",
    )
    low: Expression = Field(default=None, description="The lowest value of `randint` or `uniform`. By default it is 0.")
    high: Expression = Field(
        default=None,
        description="The values of `randint` or `uniform` stay below this. By default it is 100 for `randint` (2 "
        "for bool) and 1 for `uniform`.",
    )
    mean: Expression = Field(default=None, description="The mean of `normal`. By default it is 0.")
    std: Expression = Field(default=None, description="The standard deviation of `normal`. By default it is 1.")
    value: Expression = Field(
        default=None, description="An expression over the tensors above it that gives its values, in place of `fill`."
    )
    file: DataFile | None = Field(
        default=None,
        description="A file that holds its values, in place of `fill`: `w.npy`, `w.pt` or `w.safetensors:NAME`.",
    )
    layout: Layout = Field(
        default="contiguous", description="How it lies in memory: `contiguous`, `channels_last` or a list of strides."
    )
    device: Annotated[str, choice("auto", "cpu", "pinned")] = Field(
        default="auto",
        description="`auto` puts it on the case's device. `cpu` keeps it in the host's memory, and `pinned` in "
        "pinned memory.",
    )

    def problems(self) -> Problems:
        given = [key for key in ("fill", "value", "file") if getattr(self, key) is not None]
        if len(given) > 1:
            yield (given[1],), f"give `{given[0]}` or `{given[1]}`, not both"
        elif self.shape is None and self.value is None and self.file is None:
            yield ("shape",), "this key is required"
        fills = {"low": ("uniform", "randint"), "mean": ("normal",), "std": ("normal",)}
        if self.value is not None or self.file:
            fills["high"] = fills["low"]
        for key, wanted in fills.items():
            is_ranged = self.low is not None or self.high is not None
            fits = self.fill in wanted if given else "normal" not in wanted or not is_ranged
            if getattr(self, key) is not None and not fits:
                yield (key,), f"`{key}` is for fill: {' or '.join(wanted)}"


class Work(Model):
    bytes: Expression = Field(
        default=None, description="The bytes that one call reads and writes. It gives `bandwidth_gb_s`."
    )
    flops: Expression = Field(default=None, description="The floating-point operations of one call. It gives `tflops`.")
    items: Expression = Field(
        default=None, description="Anything else that one call handles, such as tokens. It gives `items_per_s`."
    )
    dtype: Expression = Field(
        default=None,
        description="The dtype whose peak `flops_pct` refers to, or `\"'tf32'\"`. By default it is the `dtype` axis, "
        "or else that of the largest input.",
    )


class TensorBenchmark(Benchmark):
    argument_names: ClassVar[tuple[str, ...]] = ()  # that `args` may use beside the benchmark's own
    has_result: ClassVar[bool] = False  # what the code returns can be checked

    tensors: dict[str, Tensor] = Field(
        default={}, description="Maps a name to a tensor that kernrig makes for each case."
    )
    args: Annotated[list[Expression], Listed] = Field(
        default=[],
        description="The positional arguments of the call. Each is an expression, evaluated outside the timing.",
    )
    reset: Annotated[list[Text], Listed] = Field(
        default=[],
        description="The tensors to restore before every call, outside the timing. Each sample is then one call.",
    )
    work: Work = Field(default_factory=Work, description="What one call does. Rates such as GB/s follow from it.")
    on_invalid: Annotated[str, choice("error", "skip")] = Field(
        default="error",
        description="What becomes of a case that does not compile or does not fit the device: `error` or `skip`.",
    )

    def open_names(self) -> set[str]:
        """The names in its keys that only a worker can tell from mistakes."""
        return set()

    def takes_gradients(self) -> bool:
        """Whether gradients may be compared beyond those of the tensors with `requires_grad`."""
        return False

    def declarations(self) -> Iterator[tuple[KeyPath, str]]:
        yield from super().declarations()
        yield from ((("tensors", name), name) for name in self.tensors)

    def expressions(self, scalars: list[str]) -> Uses:
        everything = [*scalars, *self.tensors, *self.open_names()]
        yield from super().expressions(scalars)
        for index, value in enumerate(self.args):
            yield ("args", index), value, [*everything, *self.argument_names]
        yield from ((("work", name), value, everything) for name, value in self.work)
        for name, value in self.check.expect.items() if self.check else ():
            yield ("check", "expect", name), value, everything
        if self.check:
            yield from ((("check", key), getattr(self.check, key), everything) for key in ("rtol", "atol"))
        for index, (name, tensor) in enumerate(self.tensors.items()):
            earlier = everything[: len(scalars) + index]
            for key in ("shape", "dtype", "low", "high", "mean", "std", "value"):
                by_rank = ["rank"] * (key == "shape" and "world_size" in self.axis_names)
                yield ("tensors", name, key), getattr(tensor, key), [*earlier, *by_rank]
            if isinstance(tensor.layout, list):
                yield ("tensors", name, "layout"), tensor.layout, earlier

    def why_no_reset(self, name: str) -> str | None:
        if name in self.tensors or name in self.open_names():
            return None
        return f"'{name}' is not a tensor. {suggest(name, self.tensors)}"

    def problems(self) -> Problems:
        for name, tensor in self.tensors.items():
            yield from ((("tensors", name, *key), problem) for key, problem in tensor.problems())
        yield from ((("reset",), problem) for problem in map(self.why_no_reset, self.reset) if problem)
        if self.reset and (batch := self.measure.batch or 1) > 1:
            yield ("measure", "batch"), f"`reset` works between samples, so the batch must be 1, not {batch}"
        if self.check is None or not self.check.enabled:
            return
        if sum(map(bool, (self.check.expect, self.check.reference, self.check.variant))) != 1:
            yield ("check",), "a check needs either `expect` or `reference`, or else `variant`"
        targets = [*self.tensors, *self.open_names(), *(["result"] if self.has_result else [])]
        for name in self.check.expect:
            if name not in targets:
                yield ("check", "expect", name), f"'{name}' is not a tensor. {suggest(name, targets)}"
        targets += [f"{name}.grad" for name, tensor in self.tensors.items() if tensor.requires_grad]
        for name in self.check.ignore:
            if name in self.check.expect:
                yield ("check", "ignore"), f"'{name}' is under `expect` too"
            elif name.endswith(".grad") and self.takes_gradients():
                continue
            elif name not in targets and not (self.has_result and name.startswith("result ")):
                yield ("check", "ignore"), f"'{name}' is nothing that is compared. {suggest(name, targets)}"
