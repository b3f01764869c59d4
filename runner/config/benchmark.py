"""The keys that every kind of benchmark has, and those of a kind that calls code on tensors.

Once resolved, each benchmark and variant is whole, with its own settings.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny

from runner.config.axes import AxisKeys
from runner.config.check import Check, covers
from runner.config.fields import (
    DataFile,
    Expression,
    Fill,
    Flag,
    Folder,
    Layout,
    Listed,
    Points,
    Text,
    as_list,
    choice,
    shorthand,
)
from runner.config.kinds import BUILT_IN_KINDS, load_kind, parse_kind
from runner.config.scalars import KeyPath
from runner.config.settings import Model, Settings
from runner.errors import BadValue, suggest
from runner.expressions import names_in

PLACE_NAMES = ("device_name", "hosts")  # that `where` and `require` see, unless the benchmark has its own
Problems = Iterator[tuple[KeyPath, str]]
Uses = Iterator[tuple[KeyPath, Any, list[str]]]


class Requirement(Model):
    that: Expression = Field(description="A condition on the metrics and the case's names. In a list, all must hold.")
    where: Expression = Field(default=None, description="A condition that chooses the cases that must meet `that`.")


_Condition = Requirement | str | bool
Requirements = Annotated[
    list[Annotated[Requirement, shorthand("that", _Condition)]],
    BeforeValidator(as_list, json_schema_input_type=list[_Condition] | _Condition | None),
]


class Pairing(NamedTuple):
    """The hosts or ranks for each pair of which a benchmark has a case."""

    units: str  # hosts or ranks
    rounds: int | None  # after so many, only the doubtful are measured again


def parse_benchmark(data: Any) -> "Benchmark":
    """Validate a whole benchmark as the spec of its kind."""
    if isinstance(data, Benchmark):
        return data
    if not isinstance(data, dict) or "kind" not in data:
        raise BadValue("a benchmark needs `kind`")
    benchmark: Benchmark = load_kind(data["kind"]).spec.model_validate(data)
    return benchmark


OfItsKind = (BeforeValidator(parse_benchmark), SerializeAsAny())  # type: ignore[type-arg]


class Benchmark(Settings):
    """The keys of every benchmark. A kind's spec adds its own, and overrides the class variables and methods.

    A key called `code` is taken literally, so `${...}` is not resolved in it.
    """

    axis_keys: ClassVar[AxisKeys] = {}  # in the order in which they stand in a case's name
    alternatives: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # setting the one key takes the others away
    extension_keys: ClassVar[Collection[KeyPath]] = ()  # whose function may be in a C++ or CUDA file
    metric_names: ClassVar[tuple[str, ...]] = ()  # of the kind's own metrics, for `require` and `objective`
    default_x: ClassVar[str | None] = None
    fallback_x: ClassVar[str | None] = None  # for a case that does not use the x axis
    discovers: ClassVar[bool] = False  # its cases and axes are found in its code, by the kind's `discoverer`

    kind: Annotated[str, PlainValidator(parse_kind, json_schema_input_type=str)] | None = Field(
        default=None,
        description="What is measured: `python`, `cuda`, `triton`, `collective`, `pytest`, `asv`, or a kind that a "
        "package adds. It is required.",
    )
    description: Text = Field(
        default="", description="One line about the benchmark, for `kernrig list`, the report and MLflow."
    )
    folder: Folder | None = Field(
        default=None, description="Where its Python modules are looked up. By default that is the YAML file's folder."
    )

    axes: dict[str, Any] = Field(
        default={},
        description="Maps a name to a value, a list or a range such as `1KiB..1MiB:x4`. Each combination is a case.",
    )
    points: Points = Field(
        default=[],
        description="Rows of values that vary together, such as `[{m: 1, n: 2}]`, or a CSV or JSON file of rows. "
        "Each row is combined with `axes`.",
    )
    let: dict[str, Expression] = Field(
        default={}, description="Maps a name to an expression over the axes, for use in other expressions."
    )
    where: Expression = Field(default=None, description="A condition on the axes, which a case must meet to be run.")
    x: Text | None = Field(
        default=None,
        description="The axis of whole numbers that curves run along. By default it is `size` for a collective, and "
        "otherwise the first such axis.",
    )
    variants: dict[str, Annotated["Benchmark", *OfItsKind]] = Field(
        default={},
        description="Maps a name to keys that replace the benchmark's own. Speed-ups are over the first variant.",
    )
    candidate: Flag = Field(
        default=False,
        description="Whether a variant is a candidate, which fails alone and is ranked with the others. A `*` in a "
        "variant's path makes one of each file.",
    )
    part_of: Text | None = Field(
        default=None,
        description="The benchmark whose call makes each case of this one `calls` times. The report predicts each "
        "variant's gain there.",
    )

    check: Annotated[Check | None, shorthand("enabled", Check | Flag | None)] = Field(
        default=None,
        description="What the right answer is. A case that gives another is `wrong`. A collective has its own, and "
        "takes only `true` or `false`.",
    )
    require: Requirements = Field(
        default=[],
        description="Conditions on the metrics, such as `time_us < 100`. A case that fails one is `missed`, and fails "
        "the run.",
    )
    metrics: dict[str, Expression] = Field(
        default={},
        description="Maps a new metric's name to an expression over the measured metrics and the case's names.",
    )

    @classmethod
    def keys_among(cls, requested: Collection[str]) -> AxisKeys:
        """The keys that make an axis, where those in `requested` were asked for."""
        return {name: key for name, key in cls.axis_keys.items() if not key.on_request or name in requested}

    @property
    def active_keys(self) -> AxisKeys:
        """The keys that make an axis in this benchmark."""
        return self.keys_among([name for name in self.axis_keys if getattr(self, name, None) is not None])

    @property
    def against(self) -> "Benchmark | None":
        """The variant that its check holds it against."""
        return parse_benchmark(self.check.against) if self.check and self.check.against else None

    @property
    def companion_name(self) -> str | None:
        """The name of another benchmark that runs in this one's cases. Its keys go under `companion_keys`."""
        return None

    @property
    def companion(self) -> "Benchmark | None":
        """The benchmark that `companion_name` names."""
        return None

    @property
    def embedded(self) -> list["Benchmark"]:
        """The benchmarks whose code it runs beside its own."""
        return [benchmark for benchmark in (self.against, self.companion) if benchmark]

    def with_line_info(self) -> "Benchmark":
        """The benchmark with source lines in the kernels that kernrig compiles for it."""
        return self

    @property
    def pairing(self) -> "Pairing | None":
        return None

    @classmethod
    def axis_defaults(cls, written: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults of axes that depend on the benchmark's other keys."""
        return {}

    def is_checked(self, names: Mapping[str, Any]) -> bool:
        """Whether a case's answer is checked.

        The variant that the others are held against is not held against itself.
        """
        check = self.check
        return bool(check and check.enabled and (check.variant is None or check.variant != names.get("variant")))

    @property
    def point_names(self) -> list[str]:
        return list(self.points[0]) if self.points else []

    @property
    def env_axes(self) -> dict[str, tuple[str | None, ...]]:
        return {name: values for name, values in self.env.items() if isinstance(values, tuple)}

    @property
    def axis_names(self) -> list[str]:
        return [*self.axes, *self.point_names, *self.env_axes]

    @classmethod
    def not_inherited(cls, variant: Mapping[str, Any], changes_kind: bool) -> set[str]:
        """The keys of its benchmark that a variant of this kind does without."""
        return {other for key, others in cls.alternatives.items() if variant.get(key) is not None for other in others}

    def uses_axis(self, name: str, values: Mapping[str, Any] | None = None) -> bool:
        """Whether the axis means anything to the case with these values, or without them, to any case."""
        return True

    def unshown_values(self) -> dict[str, object]:
        """Map some axes to the value at which a case's name leaves the axis out."""
        return {}

    def declarations(self) -> Iterator[tuple[KeyPath, str]]:
        """The names that expressions can use, each with the key that brings it in."""
        yield from ((("axes", name), name) for name in self.axes)
        yield from ((("points", 0, name), name) for name in self.point_names)
        yield from ((("env", name), name) for name in self.env_axes)
        yield from ((("let", name), name) for name in self.let)

    def constant_names(self) -> list[str]:
        """The names in its expressions that it leaves to its code, such as the macros of a CUDA source."""
        return []

    def names_in_code(self, names: list[str]) -> list[str]:
        """Pick the names that its code has a word for. Any other is a mistake, with no need to build."""
        return names

    def expressions(self, scalars: list[str]) -> Uses:
        """Each expression with its key, and the names that it may use. `scalars` are the names of the case."""
        yield ("where",), self.where, [*scalars, *PLACE_NAMES]
        yield from ((("let", name), value, scalars) for name, value in self.let.items())

    def problems(self) -> Problems:
        """What is wrong beyond the types of the keys, each with its key."""
        if self.check and self.check.enabled and self.check.model_fields_set - {"enabled"}:
            yield ("check",), f"a {self.kind} benchmark has no tensors to check; `check` can only be true or false"

    def losses(self) -> Problems:
        """The keys that are allowed but have no effect. Each gets a notice."""
        yield from ()

    def lacks_one_of(self, *keys: str) -> Problems:
        """A problem unless exactly one of these keys is set."""
        if sum(getattr(self, key) is not None for key in keys) != 1:
            wanted = " or ".join(f"`{key}`" for key in keys)
            yield (), f"a {self.kind} benchmark needs {f'either {wanted}' if len(keys) > 1 else wanted}"


class Tensor(Model):
    shape: Expression = Field(
        default=None, description="Its sizes, such as `[m, n]` or `x.shape`. It is required without `value` or `file`."
    )
    dtype: Expression = Field(
        default=None, description="The elements' type. By default it is the `dtype` axis, or else float32."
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
    low: Expression = Field(default=None, description="The lowest value of `randint` or `uniform`, by default 0.")
    high: Expression = Field(
        default=None,
        description="The bound that the values stay below. By default it is 100 for `randint` (2 for bool) and 1 for "
        "`uniform`.",
    )
    mean: Expression = Field(default=None, description="The mean of `normal`, by default 0.")
    std: Expression = Field(default=None, description="The standard deviation of `normal`, by default 1.")
    value: Expression = Field(default=None, description="Its values as an expression over the tensors above it.")
    file: DataFile | None = Field(
        default=None, description="A file of its values: `w.npy`, `w.pt` or `w.safetensors:NAME`."
    )
    layout: Layout = Field(default="contiguous", description="`contiguous`, `channels_last` or a list of strides.")
    device: Annotated[str, choice("auto", "cpu", "pinned")] = Field(
        default="auto",
        description="`auto` is the case's device. `cpu` is the host's memory, and `pinned` is pinned memory.",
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
            has_bound = self.low is not None or self.high is not None
            fits_default = "normal" not in wanted or not has_bound  # a bound rules out the default of normal
            fits = self.fill in wanted if given else fits_default
            if getattr(self, key) is not None and not fits:
                yield (key,), f"`{key}` is for fill: {' or '.join(wanted)}"


class Work(Model):
    bytes: Expression = Field(default=None, description="The bytes that one call reads and writes.")
    flops: Expression = Field(default=None, description="The floating-point operations of one call.")
    items: Expression = Field(default=None, description="Anything else that one call handles, such as tokens.")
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
        default=[], description="The call's positional arguments, as expressions that are evaluated outside the timing."
    )
    reset: Annotated[list[Text], Listed] = Field(
        default=[],
        description="The tensors, arguments or variables to restore before every call, outside the timing. Each sample "
        "is then one call.",
    )
    work: Work = Field(default_factory=Work, description="What one call does. Rates such as GB/s follow from it.")
    on_invalid: Annotated[str, choice("error", "skip")] = Field(
        default="error",
        description="What becomes of a case that does not compile or does not fit the device: `error` or `skip`.",
    )

    def open_names(self) -> set[str]:
        """The names in its keys that only a worker can tell from mistakes."""
        return set()

    def given_apart(self) -> list[Any]:
        """The expressions that reach the code otherwise than as arguments. A reference may ask for their tensors."""
        return []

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
        for key in self.check.derived_keys if self.check else ():
            yield ("check", "expect", key), key, [*everything, *(["result"] if self.has_result else [])]
        for path, value in self.check.written_tolerances().items() if self.check else ():
            yield ("check", *path), value, everything
        for index, (name, tensor) in enumerate(self.tensors.items()):
            earlier = everything[: len(scalars) + index]
            for key in ("shape", "dtype", "low", "high", "mean", "std", "value"):
                by_rank = ["rank"] if key == "shape" and "world_size" in self.axis_names else []
                yield ("tensors", name, key), getattr(tensor, key), [*earlier, *by_rank]
            if isinstance(tensor.layout, list):
                yield ("tensors", name, "layout"), tensor.layout, earlier

    def why_no_reset(self, name: str) -> str | None:
        """Why `reset` cannot take a name, or None if it can."""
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
        yield from ((("check", *key), problem) for key, problem in self.check.conflicts())
        targets = [*self.tensors, *self.open_names(), *(["result"] if self.has_result else [])]
        read = set(self.check.expect)
        for name in self.check.expect:
            try:
                read |= (names := {name} if name.isidentifier() else names_in(name))
            except BadValue as error:
                raise BadValue(str(error), ("check", "expect", name)) from None
            if names.isdisjoint(targets):
                what = "is not a tensor" if name.isidentifier() else "uses no tensor"
                yield ("check", "expect", name), f"'{name}' {what}. {suggest(min(names, default=name), targets)}"
            elif re.search(r"\.grad\b", name):
                yield ("check", "expect", name), "a gradient follows from `result`, or from a `reference`"
        targets += [f"{name}.grad" for name, tensor in self.tensors.items() if tensor.requires_grad]
        for name in self.check.ignore:
            is_state = covers("state", name) and not self.check.expect
            is_weights = name.startswith("module.") and "module" in targets  # which only the worker can list
            if name in read:
                yield ("check", "ignore"), f"'{name}' is under `expect` too"
            elif (name.endswith(".grad") and self.takes_gradients()) or is_state or is_weights:
                continue
            elif name not in targets and not (self.has_result and name.startswith("result ")):
                yield ("check", "ignore"), f"'{name}' is nothing that is compared. {suggest(name, targets)}"


def spec_of(kind: object) -> type[Benchmark]:
    """The class with a kind's keys. A kind that is missing or unknown has only the keys of every benchmark."""
    with suppress(BadValue):
        spec: type[Benchmark] = load_kind(kind).spec if kind is not None else Benchmark
        return spec
    return Benchmark


def specs_for(bench: Any) -> list[type[Benchmark]]:
    """The specs that speak for a benchmark as it is written.

    These are its kind's, and then its variants', which may use any of its keys.
    """
    variants = bench.get("variants") if isinstance(bench, dict) else None
    layers = [bench, *(variants.values() if isinstance(variants, dict) else ())]
    return list(dict.fromkeys(spec_of(layer.get("kind")) for layer in layers if isinstance(layer, dict)))


def built_in_specs() -> list[type[Benchmark]]:
    return [spec_of(name) for name in BUILT_IN_KINDS]
