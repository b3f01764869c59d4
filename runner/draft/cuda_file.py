"""What a draft reads in the text of a CUDA file: its functions, their parameters' names, and its own launches."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.draft.draft import Offer, Use
from runner.draft.launch_site import LaunchSite, parse
from runner.dtypes import DTYPES
from runner.plan.definitions import (
    DIRECTIVE,
    IN_PARENTHESES,
    Definition,
    placed_definitions,
    split_list,
    without_comments_and_strings,
)
from runner.plan.sources import included_files
from runner.textfiles import read_text

_MAX_LENGTH = 2**26
_NOT_A_NAME = re.compile(r"__restrict(__)?|const|volatile|int|long|short|char|unsigned|float|double|bool")
_CAST = re.compile(r"\((?:(?:unsigned|u?int\w*|long|size_t|float|double) ?)+\)|static_cast<[\w :]+>|std::")
_ASSIGNMENT = re.compile(r"(?<![=!<>])=(?!=)|\]\s*(\+\+|--)")
_UPDATE = re.compile(r"[^=]*\](\.\w+)?\s*([-+*/|&^]=|\+\+|--)")
_DECLARED = r"(?:\b(?!else\b)\w+\s+|,\s*)"  # what comes before the name in a declaration
_SUFFIX = re.compile(r"\b(\d[\d.]*(?:e-?\d+)?)[fuUlL]+\b")
INTEGER = re.compile(r"\b(u?int\w*|unsigned|size_t|long|short|auto)\b")
THREADS = re.compile(r"block_?(size|dim)|(n|num_?)?threads(_?per_?block)?", re.IGNORECASE)
USUAL_THREADS = 256


class Function(NamedTuple):
    """A kernel or a host function that an entry can name."""

    name: str  # with its namespaces
    definition: Definition
    body: str
    given: Sequence[str] = ()  # the template arguments that the user has named

    @property
    def is_one_block(self) -> bool:
        """Whether a kernel never asks which block it is. One that uses no index leaves that to what it calls."""
        return bool(self.dimensions("threadIdx")) and not re.search(r"blockIdx|grid|cluster", self.body)

    @property
    def spelled(self) -> str:
        return f"{self.name}({', '.join(self.definition.parameters)})"

    def dimensions(self, index: str) -> int:
        """How many dimensions of `threadIdx` or `blockIdx` the body uses."""
        return 1 + max(map("xyz".index, re.findall(rf"\b{index}\.([xyz])", self.body)), default=-1)

    def use_of(self, pointer: str) -> Use:
        """What the body does with a pointer that is not to const. It is written, unless the text shows more."""
        uses = set()
        for use in re.finditer(rf"\b{re.escape(pointer)}\b(\s*\[)?", self.body):
            before = re.split(r"[;{}]", self.body[: use.start()].replace("&&", ""))[-1]
            after = self.body[use.end() :].partition(";")[0]
            if re.search(r"\batomic\w+\s*\([\s&(]*$", before):
                return "added to"
            if not use[1] and not before.strip() and after.lstrip().startswith("+="):  # it only moves on
                continue
            if use[1] and _ASSIGNMENT.search(before) and "&" not in before and not _ASSIGNMENT.search(after):
                uses.add("read")
            else:
                uses |= {"read", "written"} if use[1] and _UPDATE.match(after) else {"written"}
        return "changed in place" if len(uses) == 2 else "read" if "read" in uses else "written"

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


def _changes_to(named: str, code: str) -> int:
    """How many places give a value to a variable or to a part of it, or take its address or a reference to it."""
    assigns = rf"{named}(?:\.[xyz])?\s*(?:(?:[-+*/%|&^]|<<|>>)?=(?!=)|\+\+|--|[({{])"
    return len(re.findall(rf"{assigns}|(?:\+\+|--|[(,=]\s*&|&\s*\w+\s*=|\bcin\s*>>)\s*{named}", code))


def _functions_in(code: str) -> Iterator[Function]:
    for definition, namespaces, end in placed_definitions(code):
        is_member = definition.head.rstrip().endswith(":") or namespaces is None
        if definition.is_kernel or not (is_member or "__device__" in definition.head or definition.name == "main"):
            name = "::".join([*filter(None, namespaces or ()), definition.name])
            yield Function(name, definition, code[definition.body_start : end])


class CudaFile:
    """The text of a CUDA file and of the headers beside it, without comments, strings and directives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        files = included_files([str(path)], "", [str(path.parent)])
        texts = [without_comments_and_strings(read_text(Path(file), _MAX_LENGTH)) for file in files]
        directives = [line for text in reversed(texts) for line in DIRECTIVE.findall(text)]
        self._macros = dict(re.findall(r"(?m)^\s*#\s*define[ \t]+(\w+)[ \t]+(.+)", "\n".join(directives)))
        self.has_kernel_macros = any("__global__" in line for line in directives)
        own, *headers = (DIRECTIVE.sub("", text) for text in texts)
        self.code = "\n".join([own, *headers])
        self._functions = list(_functions_in(own))
        self._functions += [one for code in headers for one in _functions_in(code) if one.definition.is_kernel]

    def overloads(self, function: Function) -> list[Function]:
        return [other for other in self._functions if other.name == function.name]

    def _target_of(self, function: Function) -> str:
        """A function's name, with its parameters if it is overloaded."""
        return function.spelled if len({other.spelled for other in self.overloads(function)}) > 1 else function.name

    def function(self, target: str) -> Function:
        """The function that an offer names. Any other name is taken for a kernel that a macro defines."""
        unseen = Function(target, Definition(target, "__global__", [], 0), "")
        return next((function for function in self._functions if self._target_of(function) == target), unseen)

    def initialisers(self) -> list[str]:
        """The host functions without parameters that are named as if they set the GPU's memory up, and that do."""
        return [
            function.name
            for function in self._functions
            if re.search(r"(?i)init|setup", function.definition.name)
            and not (function.definition.parameters or function.definition.is_kernel or function.template)
            and re.search(r"\bcuda(Malloc|MemcpyToSymbol)", function.body)
        ]

    def offers(self) -> list[Offer]:
        offers = {
            self._target_of(function): (
                "kernel" if function.definition.is_kernel else "host function",
                [name_in(parameter) or parameter for parameter in function.definition.parameters],
            )
            for function in sorted(self._functions, key=lambda function: not function.definition.is_kernel)
        }
        return [Offer(name, *offer) for name, offer in offers.items()]

    def _constant(self, name: str) -> ast.expr | None:
        """The value of a macro, or of a constant that is declared at the start of a line."""
        declared = re.search(rf"(?m)^(?:static +)?const(?:expr)? [\w ]*\b{re.escape(name)}\s*=([^;]+);", self.code)
        return as_python(self._macros.get(name) or (declared[1] if declared else ""))

    def launch_of(self, kernel: Function) -> Launch:
        """The file's first launch of a kernel. One that is not there has no arguments."""
        name = re.escape(kernel.definition.name)
        launch = re.search(rf"\b{name}\s*(?:<([^;]*?)>\s*)??<<<([^;]*?)>>>\s*\(({IN_PARENTHESES})\)", self.code)
        if not launch:
            return Launch(LaunchSite(self._constant, divides_whole=True), [], [], [])
        spans = ((other.body_start, end) for other, _, end in placed_definitions(self.code))
        start, end = next((span for span in spans if span[0] < launch.start() < span[1]), (0, launch.start()))
        before, body = self.code[start : launch.start()], self.code[start:end]

        def assigned(variable: str) -> ast.expr | None:
            """The value that a variable is declared with, unless the function changes it."""
            named = rf"(?<![\w.]){re.escape(variable)}\b"
            if changes := _changes_to(named, body):
                value = re.search(rf"{_DECLARED}{named}\s*(?:=([^;]+)|[({{]([^;]*)[)}}]\s*);", before)
                if changes > 1 or not value:
                    return None
                return as_python("".join(split_list(value[1] or "")[:1]) or f"dim3({value[2]})")
            return self._constant(variable) or (ast.Constant(USUAL_THREADS) if THREADS.fullmatch(variable) else None)

        parts = ([as_python(item) for item in split_list(part or "")] for part in launch.groups())
        return Launch(LaunchSite(assigned, divides_whole=True), *parts)
