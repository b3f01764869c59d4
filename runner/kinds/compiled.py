"""The keys, compiler options and files that CUDA sources and torch extensions share."""

import os
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from runner.config.benchmark import TensorBenchmark
from runner.config.fields import Files, Listed, Text
from runner.errors import BadValue, Unfit
from runner.plan.sources import own_files
from runner.protocol import KernelSource, Signature

_FOLDER_OPTIONS = {"-I": r"-I\s*|--include-path[= ]|-isystem[= ]", "-L": r"-L\s*|--library-path[= ]"}
_FLAGS_BEFORE_FOLDER = ("-I", "-L", "-isystem", "--include-path", "--library-path")


class CompiledBenchmark(TensorBenchmark):
    """The keys of a benchmark whose code may have to be compiled."""

    source: Files | None = Field(
        default=None,
        description="A CUDA C++ file, or a list of them. For a torch extension, these are the files beside the one "
        "that `call` names.",
    )
    options: Annotated[list[Text], Listed] = Field(
        default=[],
        description="Flags for the compiler of a CUDA source or a torch extension, such as `--use_fast_math`.",
    )
    libraries: Annotated[list[Text], Listed] = Field(
        default=[], description="The libraries that a host function or a torch extension links, such as `cublas`."
    )

    @property
    def source_paths(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source or ()

    @property
    def compiles_cuda(self) -> bool:
        return True

    def with_line_info(self) -> Self:
        has_lines = {"-lineinfo", "--generate-line-info", "-G", "--device-debug"} & {*" ".join(self.options).split()}
        if has_lines or not self.compiles_cuda:
            return self
        return self.model_copy(update={"options": [*self.options, "-lineinfo"]})


def compiler_options(benchmark: CompiledBenchmark) -> tuple[str, ...]:
    """Give the user's flags, with their folders made relative to the YAML, like every other path in it."""
    options: list[str] = []
    for option in benchmark.options:
        if options and options[-1] in _FLAGS_BEFORE_FOLDER:
            option = f"{options.pop()} {option}"
        for flag, spellings in _FOLDER_OPTIONS.items():
            if match := re.fullmatch(f"(?:{spellings})(.+)", option):
                option = f"{flag}{Path(benchmark.folder or '', match[1])}"
        options.append(option)
    return tuple(options)


def with_headers(benchmark: CompiledBenchmark, files: tuple[str, ...], code: str = "") -> list[Path]:
    """List `files`, and the user's headers that they or `code` include."""
    source = KernelSource(
        files=files, code=code, folder=benchmark.folder, entry="", options=compiler_options(benchmark), capability=0
    )
    try:
        return [Path(os.path.normpath(path)) for path in own_files(source)]
    except OSError as error:
        if benchmark.candidate:  # whose build will tell
            return list(map(Path, files))
        raise BadValue(f"cannot read {error.filename}: {error.strerror}", key=("source",)) from None


def check_built(signature: Signature, key: str) -> None:
    """Raise the error of a build that failed, as a mistake under `key`."""
    if signature.error:
        raise Unfit(signature.error, key=(key,))
    if signature.missing:
        raise BadValue(signature.missing, key=(key,))
