"""A benchmark in the making: its names, what is guessed about each, and its text."""

import io
import json
import keyword
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ruamel.yaml import YAML

from runner.config.overrides import ROOT_KEYS
from runner.config.stored import literally
from runner.config.validate import MACHINE_NAMES
from runner.dtypes import is_dtype_axis
from runner.expressions import CONSTANTS
from runner.textfiles import printable

Use = Literal["read", "written", "changed in place", "added to"]  # what the code does with a tensor

GUESS = "guess"
ITS_DEFAULT = "its default"
TILE = re.compile(r"block|tile|chunk|^pad(ded)?_|(?-i:^B[A-Z]$)", re.IGNORECASE)
STRIDE = re.compile(r"stride|pitch|^ld_?[a-z]?$", re.IGNORECASE)
_ORDER = ("kind", "source", "entry", "setup", "call", "module", "init", "inputs", "arrays", "options", "libraries",
          "template", "axes", "let", "tensors", "args", "kwargs", "launch")  # fmt: skip
_RESERVED = {*keyword.kwlist, *CONSTANTS, *MACHINE_NAMES, *ROOT_KEYS, "variant", "result", "rank", "world_size",
             "stream", "cublas_handle"}  # fmt: skip
_FILLS = {"written": "output", "added to": "zeros"}
_MATRICES = {"a": "mk", "b": "kn", "c": "mn"}
# The numbers that are no sizes, each by a pattern for its name.
_USUAL_NUMBERS: dict[str, int | float] = {
    r"eps(ilon)?": 1e-5,
    r"p|prob|dropout(_p)?|lr|learning_rate|momentum": 0.1,
    r"alpha|beta|gamma|(\w+_)?scale|temperature": 1.0,
    r"seed|(\w+_)?(offset|start)": 0,
    r"ignore_index": -100,
}


class Offer(NamedTuple):
    """Something in a file that can be benchmarked."""

    name: str  # as it follows the colon of a target
    what: str
    parameters: list[str]


class Line(NamedTuple):
    value: Any
    comment: str = ""


def usual_number(name: str) -> int | float | None:
    """The usual value of a parameter such as `eps`, or None if its name says nothing."""
    return next((value for names, value in _USUAL_NUMBERS.items() if re.fullmatch(names, name.lower())), None)


def _stem(name: str) -> str:
    return re.sub(r"^[dg]_|_?ptr|_", "", name.lower())


def _flow(value: Any) -> str:
    """Write a value as YAML on one line."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = True, 2**20
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump({"key": literally(value)}, text)
    written = text.getvalue().strip().removeprefix("{key: ").removesuffix("}")
    # Such text needs no quotes inside braces, but it does once they are taken off.
    return json.dumps(literally(value), ensure_ascii=False) if written.startswith((":", "?")) else written


def _commented(text: str, comment: str) -> str:
    return f"{text}  # {printable(comment)}" if comment else text


class Draft:
    """A benchmark in the making. Sizes, shapes and strides depend on each other, so they are settled last."""

    def __init__(self, kind: str, folder: Path) -> None:
        """Begin a draft whose paths are relative to `folder`."""
        self._folder = folder
        self.keys: dict[str, Line | dict[str, Line]] = {"kind": Line(kind)}
        self.sizes: list[str] = []
        self._outputs: list[str] = []
        self._taken = set(_RESERVED)
        self._tensors: dict[str, Line] = {}
        self._tails: dict[str, list[int]] = {}
        self._ranks: dict[str, int] = {}
        self._strides: dict[str, str | None] = {}  # each with the tensor that came before it

    def path(self, path: Path) -> str:
        relative = os.path.relpath(path, self._folder)
        return f"./{relative}" if relative.startswith("~") else relative

    def section(self, key: str) -> dict[str, Line]:
        lines = self.keys.setdefault(key, {})
        assert isinstance(lines, dict)
        return lines

    def _claim(self, name: str) -> str:
        """Give a parameter a name that means nothing else in a config."""
        name = name.replace("dtype", "type") if is_dtype_axis(name) else name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add(self, key: str, name: str, value: Any, comment: str = GUESS) -> str:
        """Add a value under `axes` or `let`, and return the name that it has got."""
        self.section(key)[name := self._claim(name)] = Line(value, comment)
        return name

    def dtype_axis(self, dtype: str = "float32", comment: str = GUESS) -> str:
        self.section("axes").setdefault("dtype", Line(dtype, comment))
        return "dtype"

    def size(self, name: str, value: int | None = None, is_outermost: bool = False) -> str:
        """Add an axis that the tensors extend along."""
        name = self.add("axes", name, value)
        self.sizes.insert(0 if is_outermost else len(self.sizes), name)
        return name

    def integer(self, name: str, size: int | None = None) -> str:
        """Add an integer parameter. It is a size, unless its name says otherwise."""
        if STRIDE.search(name):
            name = self.add("let", name, 1)
            self._strides[name] = next(reversed(self._tensors), None)
            return name
        usual = usual_number(name)
        return self.add("let", name, usual) if isinstance(usual, int) else self.size(name, size)

    def tensor(
        self, name: str, use: Use, guesses: Sequence[str] = (), tail: Sequence[int] = (), rank: int = 0, **keys: Any
    ) -> str:
        """Add a tensor. Its shape, a guess beside `guesses`, is all the sizes or `rank` of them, and then `tail`."""
        name = self._claim(name)
        keys["fill"] = keys.get("fill") or _FILLS.get(use)
        keys = {key: value for key, value in keys.items() if value is not None}
        self._tensors[name] = Line(keys, f"{GUESS}: {', '.join(['shape', *guesses])}")
        self._tails[name], self._ranks[name] = list(tail), rank
        if use != "read":
            self._outputs.append(name)
        return name

    @property
    def is_matmul(self) -> bool:
        return sorted(size.lower() for size in self.sizes) == ["k", "m", "n"]

    def sizes_called(self, letters: str) -> list[str]:
        """The sizes of a matrix product, by their letters."""
        return [size for letter in letters for size in self.sizes if size.lower() == letter]

    def grid(self, steps: Sequence[str | int | None]) -> Line:
        """Guess a grid, from how many elements a block takes along each dimension. None stands for a whole row."""
        if not steps:
            return Line(1, f"{GUESS}: the kernel never asks which block it is")
        if not self.sizes:
            self.size("n")
        while len(self.sizes) < max(len(steps), steps.count(None) + 1):
            self.size("rows" if len(self.sizes) == 1 else "batch", is_outermost=True)
        sizes = self.sizes_called("mnk") if self.is_matmul else self.sizes
        tiled = "".join(str(step)[-1].lower() for step in steps)
        if self.is_matmul and sorted(tiled) == ["m", "n"]:  # as BM and BN are
            sizes = self.sizes_called(tiled)
        if len(steps) == 1:
            sizes = [" * ".join(sizes[:2] if self.is_matmul and steps[0] else sizes if steps[0] else sizes[:-1])]
        steps = [f"({step})" if " " in str(step) else step for step in steps]
        grid = [
            f"ceil({size} / {step})" if step not in (None, 1) else size
            for size, step in zip(sizes, steps, strict=False)
        ]
        covered = "a block for each row" if None in steps else "enough blocks to cover the sizes"
        return Line(grid[0] if len(grid) == 1 else grid, f"{GUESS}: {covered}")

    def values(self) -> dict[str, Any]:
        """The value of each axis. Sizes are such that a tensor over all of them has 1 to 16 million elements."""
        count = 2 if self.is_matmul else len(self.sizes)
        size = 2 ** (20 // count if count in (1, 2) else 24 // max(1, count))
        return {name: size if line.value is None else line.value for name, line in self.section("axes").items()}

    def _shape(self, tensor: str) -> list[Any]:
        is_matrix = self.is_matmul and not self._tails[tensor]
        sizes = self.sizes_called(_MATRICES.get(_stem(tensor), "mn")) if is_matrix else self.sizes
        rank = self._ranks[tensor] or len(sizes)
        return ([1] * rank + [*sizes])[-rank:] if rank else []

    def _settle_strides(self) -> None:
        """Give each stride to the tensor that its name begins with, or else to the one before it."""
        by_tensor: dict[str, list[str]] = defaultdict(list)
        for stride, before in self._strides.items():
            rest = _stem(re.sub(r"(?i)stride|pitch|^ld", "", stride))
            named = [tensor for tensor in self._tensors if rest.startswith(_stem(tensor))]
            if tensor := max(named, key=len, default=before or next(iter(self._tensors), None)):
                by_tensor[tensor].append(stride)
        for tensor, strides in by_tensor.items():
            shape = self._shape(tensor)
            for index, stride in enumerate(strides):
                is_of_rows = len(strides) == 1 or "row" in stride.lower()
                inner = shape[1:][-1:] if is_of_rows else shape[index + 1 :]
                self.section("let")[stride] = Line(" * ".join(map(str, inner)) or 1, f"{GUESS}: contiguous")

    def _settle(self) -> None:
        if not self.sizes and any("shape" not in line.value for line in self._tensors.values()):
            self.size("n")
        values, unsettled = self.values(), self.section("axes")
        axes = self.keys["axes"] = {  # the sizes first, since curves run along the first axis
            name: unsettled[name]._replace(value="2**20" if values[name] == 2**20 else values[name])
            for name in (*self.sizes, *unsettled)
        }
        self._settle_strides()
        for name, (keys, comment) in self._tensors.items():
            keys = {"shape": [*self._shape(name), *self._tails[name]], **keys}
            if keys.get("dtype") == ("dtype" if "dtype" in axes else "float32"):
                del keys["dtype"]
            self.section("tensors")[name] = Line(keys, comment)

    def text(self) -> str:
        """Settle the draft, and write it as YAML."""
        self._settle()
        lines = []
        for key in _ORDER:
            content = self.keys.get(key)
            if isinstance(content, Line):
                lines.append(_commented(f"{key}: {_flow(content.value)}", content.comment))
            elif content:
                lines.append(f"{key}:")
                lines += [_commented(f"  {_flow(name)}: {_flow(value)}", why) for name, (value, why) in content.items()]
        expected = ", ".join(f"{name}: ..." for name in self._outputs)
        check = f"expect: {{{expected}}}" if expected else "reference: FILE.py:NAME"
        lines.append(f"# check: {{{check}}}  # fill this in, or a wrong answer is timed too")
        return "\n".join(lines) + "\n"
