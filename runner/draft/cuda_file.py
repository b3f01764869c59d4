"""What a draft reads in the text of a CUDA file: its functions, their parameters' names, and its own launches."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.draft.draft import Offer
from runner.draft.launch_site import LaunchSite, parse
from runner.dtypes import DTYPES
from runner.plan.definitions import IN_PARENTHESES, Definition, definitions, head_before, split_list
from runner.textfiles import read_text

_MAX_LENGTH = 2**26
_NO_CODE = re.compile(r"""//(?:[^\n\\]|\\.)*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:[^\n\\]|\\.)*", re.MULTILINE | re.DOTALL)
_NOT_A_NAME = re.compile(r"__restrict(__)?|const|volatile|int|long|short|char|unsigned|float|double|bool")
_CAST = re.compile(r"\((?:(?:unsigned|u?int\w*|long|size_t|float|double) ?)+\)|static_cast<[\w :]+>|std::")
_WRITE = re.compile(r"(?<![=!<>])=(?!=)|<<=|>>=|\]\s*(\+\+|--)")
_SUFFIX = re.compile(r"\b(\d[\d.]*(?:e-?\d+)?)[fuUlL]+\b")
_THREADS = re.compile(r"block_?size|(n|num_?)?threads(_?per_?block)?", re.IGNORECASE)
USUAL_THREADS = 256


class Function(NamedTuple):
    """A kernel or a host function that an entry can name."""

    name: str  # with its namespaces
    definition: Definition
    body: str

    @property
    def spelled(self) -> str:
        return f"{self.name}({', '.join(self.definition.parameters)})"

    def only_reads(self, pointer: str) -> bool:
        """Whether a pointer is used, and only ever for elements that are read on the right of an assignment."""
        uses = list(re.finditer(rf"\b{re.escape(pointer)}\b(\s*\[)?", self.body))
        for use in uses:
            before = re.split(r"[;{}]", self.body[: use.start()])[-1]
            after = self.body[use.end() :].partition(";")[0]
            may_be_written = re.search(r"&|(\+\+|--)\s*$", before.replace("&&", "")) or _WRITE.search(after)
            if not use[1] or not _WRITE.search(before) or may_be_written:
                return False
        return bool(uses)

    @property
    def template(self) -> list[str]:
        """The template's parameters, with their defaults."""
        opening = re.search(r"\btemplate\s*<", self.definition.head)
        return split_list(self.definition.head[opening.end() :]) if opening else []


class Launch(NamedTuple):
    """A `kernel<template><<<configuration>>>(arguments)` in the source."""

    site: LaunchSite
    template: list[ast.expr | None]
    configuration: list[ast.expr | None]
    arguments: list[ast.expr | None]


def name_in(declaration: str) -> str | None:
    """The name that a parameter declares, if it has one."""
    if pointer := re.search(r"\(\s*[*&]\s*(\w+)\s*\)", declaration):
        return pointer[1]
    last = re.search(r"[\s*&>]([A-Za-z_]\w*)\s*$", re.sub(r"\[.*\]|^const\b", "", declaration).strip())
    return last[1] if last and not _NOT_A_NAME.fullmatch(last[1]) else None


def without_casts(text: str) -> str:
    return _CAST.sub("", text)


def as_python(text: str) -> ast.expr | None:
    """Parse C++ arithmetic, which is Python's too once casts and suffixes are gone."""
    text = re.sub(r"sizeof\s*\((\w+)\)", lambda size: str(DTYPES.get(size[1], DTYPES["float"]).size_bytes), text)
    text = re.sub(r"\b(true|false)\b", lambda word: word[0].title(), _SUFFIX.sub(r"\1", without_casts(text)))
    return parse(text.replace("::", "."))


class CudaFile:
    """The text of a CUDA file, without comments, strings and directives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = _NO_CODE.sub(" ", read_text(path, _MAX_LENGTH))
        self._macros = dict(re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(.+)", text))
        self.code = _DIRECTIVE.sub("", text)
        self.functions = list(self._functions())

    def _functions(self) -> Iterator[Function]:
        defined = {definition.body_start: definition for definition in definitions(self.code)}
        opened: list[int] = []
        for brace in re.finditer(r"[{}]", self.code):
            if brace[0] == "{":
                opened.append(brace.start())
            elif opened and (definition := defined.get(opened.pop())):
                heads = (head_before(self.code, start) for start in opened)
                scopes = [re.search(r"\b(?:namespace|extern)\b\s*([\w:]*)\s*$", head) for head in heads]
                is_device = "__device__" in definition.head and not definition.is_kernel
                is_member = definition.head.rstrip().endswith(":") or not all(scopes)
                if not (is_device or is_member or definition.name == "main"):
                    name = "::".join([*(scope[1] for scope in scopes if scope and scope[1]), definition.name])
                    yield Function(name, definition, self.code[definition.body_start : brace.end()])

    def target_of(self, function: Function) -> str:
        """A function's name, with its parameters if it is overloaded."""
        is_overloaded = len({other.spelled for other in self.functions if other.name == function.name}) > 1
        return function.spelled if is_overloaded else function.name

    def offers(self) -> list[Offer]:
        kernels_first = sorted(self.functions, key=lambda function: not function.definition.is_kernel)
        offers = {
            self.target_of(function): Offer(
                self.target_of(function),
                "kernel" if function.definition.is_kernel else "host function",
                [name_in(parameter) or parameter for parameter in function.definition.parameters],
            )
            for function in kernels_first
        }
        return list(offers.values())

    def constant(self, name: str) -> ast.expr | None:
        """The value of a macro, or of a constant that is declared at the start of a line."""
        declared = re.search(rf"(?m)^(?:static +)?const(?:expr)? [\w ]*\b{re.escape(name)}\s*=([^;]+);", self.code)
        return as_python(self._macros.get(name) or (declared[1] if declared else ""))

    def launch_of(self, kernel: Function) -> Launch:
        """The file's first launch of a kernel. One that is not there has no arguments."""
        name = kernel.definition.name
        launch = re.search(rf"\b{name}\s*(?:<([^;]*?)>\s*)??<<<([^;]*?)>>>\s*\(({IN_PARENTHESES})\)", self.code)
        if not launch:
            return Launch(LaunchSite(self.constant, divides_whole=True), [], [], [])
        starts = [other.body_start for other in definitions(self.code) if other.body_start < launch.start()]
        before = self.code[max(starts, default=0) : launch.start()]

        def assigned(variable: str) -> ast.expr | None:
            pattern = rf"\b{re.escape(variable)}\s*(?:=(?!=)([^;]+)|[({{]([^;]*)[)}}]\s*);"
            for value, sizes in reversed(re.findall(pattern, before)):
                return as_python("".join(split_list(value)[:1]) or f"dim3({sizes})")
            return self.constant(variable) or (ast.Constant(USUAL_THREADS) if _THREADS.fullmatch(variable) else None)

        parts = ([as_python(item) for item in split_list(part or "")] for part in launch.groups())
        return Launch(LaunchSite(assigned, divides_whole=True), *parts)
