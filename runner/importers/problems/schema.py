"""The fields of a definition, a workload and a solution. The two formats share most, so these models read both."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, PlainValidator, model_validator

from runner.errors import BadValue, shorten
from runner.importers.imported import Items
from runner.textfiles import printable, undecoded

PythonLanguage = Literal["python", "pytorch", "triton", "cute_dsl", "cutile", "cudnn_frontend", "tilelang"]
CompiledLanguage = Literal["cpp", "cuda", "cuda_cpp", "cutlass", "cudnn", "cublas"]
Language = Literal[PythonLanguage, CompiledLanguage]
_Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip
# What no shell, build file or key of a config reads as anything but a name.
_PLAIN_PART = re.compile(r"[\w.+=,@-]{1,200}", re.ASCII)


def _text(value: str) -> str:
    if problem := undecoded(value):
        raise BadValue(problem)
    return value


def _inner_path(value: str) -> str:
    """Spell a relative path plainly, and refuse one that could lead out of its folder."""
    path = PurePosixPath(value)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise BadValue(f"{shorten(value)} must be a file's path inside its folder: not absolute, and without '..'")
    if len(value) > 1000:
        raise BadValue("a path may have 1,000 characters at most")
    return str(path)


def _source_path(value: str) -> str:
    if not all(map(_PLAIN_PART.fullmatch, value.split("/"))):
        raise BadValue(f"the names in {shorten(value)} may have only ASCII letters, digits and _.+=,@-, up to 200")
    return value


def _flag(value: str) -> str:
    if printable(value) != value:
        raise BadValue(f"{shorten(value)} has a control character")
    return value


def _scalar(value: Any) -> Any:
    if not (isinstance(value, int | float) and abs(value) < 2**128):  # as far as float32 and an axis go
        raise BadValue(f"expected a finite number below 2**128, true or false, not {shorten(value)}")
    return value


def _size(value: Any) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value % 1:
        raise BadValue(f"expected a whole number from 0 up, not {shorten(value)}")
    return int(value)


Text = Annotated[str, AfterValidator(_text)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_text)]
InnerPath = Annotated[Name, AfterValidator(_inner_path)]
Flags = Items[Annotated[Text, AfterValidator(_flag)]]
Size = Annotated[int, PlainValidator(_size)]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class _Typed(Strict):
    """An object whose `type` says which of its other fields it has."""

    def require_only(self, kind: str, *needed: str) -> None:
        given = {name for name, value in self if value is not None} - {"type", "description"}
        if missing := set(needed) - given:
            raise BadValue(f"the type '{kind}' needs `{min(missing)}`")
        if extra := given - set(needed):
            raise BadValue(f"the type '{kind}' has no `{min(extra)}`")


class Axis(_Typed):
    type: Literal["const", "var", "expr"]
    value: Size | None = None
    expression: Name | None = None
    description: Text | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> "Axis":
        self.require_only(self.type, *{"const": ["value"], "expr": ["expression"]}.get(self.type, []))
        return self


class TensorSpec(Strict):
    shape: Items[Name] | None
    dtype: _Dtype
    description: Text | None = None
    optional: bool = False  # the harness makes it all the same


class Definition(Strict):
    name: Name
    axes: dict[Name, Axis]
    inputs: dict[Name, TensorSpec]
    outputs: Annotated[dict[Name, TensorSpec], Field(min_length=1)]
    reference: Name
    constraints: Items[Name] | None = None
    custom_inputs_entrypoint: Text | None = None
    op_type: Text | None = None
    description: Text | None = None
    tags: Items[Text] | None = None
    hf_id: Text | None = None


class Input(_Typed):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: Annotated[int | float | bool, PlainValidator(_scalar)] | None = None
    path: InnerPath | None = None
    tensor_key: Name | None = None

    @model_validator(mode="after")
    def _has_its_fields(self) -> "Input":
        self.require_only(self.type, *{"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(self.type, []))
        return self


class Tolerance(Strict):
    """A workload's tolerance, with the defaults of SOL-ExecBench."""

    max_atol: Bound = 1e-2
    max_rtol: Bound = 1e-2
    required_matched_ratio: Bound = Field(
        default=0.99, le=1, validation_alias=AliasChoices("required_matched_ratio", "required_match_ratio")
    )
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Strict):
    uuid: Name
    axes: dict[Name, Size]
    inputs: dict[Name, Input]
    tolerance: Tolerance | None = None


class Trace(Strict):
    """A workload as FlashInfer Trace stores it, with or without what some solution once did on it."""

    definition: Name
    workload: Workload
    solution: Any = None
    evaluation: Any = None


class CompileOptions(Strict):
    cflags: Flags = []
    cuda_cflags: Flags = ["-O3", "--use_fast_math"]
    ld_flags: Flags = ["-lcuda"]


class BuildSpec(Strict):
    language: Language | None = None
    languages: Items[Language] = []
    entry_point: Name
    destination_passing_style: bool = True
    binding: Text | None = None
    compile_options: CompileOptions | None = None
    target_hardware: Items[Text] = []
    dependencies: Items[Text] | None = None


class Source(Strict):
    path: Annotated[InnerPath, AfterValidator(_source_path)]
    content: Text | None = None


class Solution(Strict):
    name: Name
    definition: Name
    spec: BuildSpec
    sources: Items[Source]
    author: Text | None = None
    description: Text | None = None
