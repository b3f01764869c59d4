"""The functions that a C++ text defines, as the text spells them.

This reads names, which no compiler's output has. What a type or an entry really is, the compiler is asked.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

IN_PARENTHESES = r"(?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+"  # a pattern for text whose parentheses match
_NO_DECLARATION = re.compile(r"^\s*$|\b(return|else|do|if|for|while|case)\b|[=(,.]\s*$|->\s*$")
_NO_CODE = re.compile(r"""//(?:[^\n\\]|\\.)*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)'""", re.DOTALL)
DIRECTIVE = re.compile(r"^[ \t]*#(?:[^\n\\]|\\.)*", re.MULTILINE | re.DOTALL)
_LONGEST_HEAD = 1000
SETUP_ARITY = -1  # of a source whose entry is a `setup`. No overload has it, so none is guessed


class Definition(NamedTuple):
    """A function with a body."""

    name: str
    head: str  # all before the name: the template's parameters, the qualifiers and the return type
    parameters: list[str]  # without their defaults
    body_start: int  # where its brace is in the text

    @property
    def is_kernel(self) -> bool:
        return "__global__" in self.head

    @property
    def is_template(self) -> bool:
        return bool(re.search(r"\btemplate\b", self.head))


def split_list(text: str) -> list[str]:
    """Split C++ text at the commas that are in no brackets. A `>` that closes nothing ends the list."""
    items, depth = [""], 0
    for token in re.findall(r"->|<<|.", text, re.DOTALL):
        depth += (token in ("<", "(", "[", "{")) - (token in (">", ")", "]", "}"))
        if depth < 0:
            break
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def without_comments_and_strings(text: str) -> str:
    return _NO_CODE.sub(" ", text)


def head_before(code: str, position: int) -> str:
    """The text from the start of a declaration up to a position in it."""
    return re.split(r"[;{}]|#.*\n", code[max(0, position - _LONGEST_HEAD) : position])[-1]


def definitions(code: str, name: str | None = None) -> Iterator[Definition]:
    """Yield the functions of this name, or all, in code that has no comments."""
    named = r"\w++" if name is None else re.escape(name)
    for match in re.finditer(rf"\b({named})\s*\(({IN_PARENTHESES})\)\s*(?:noexcept\s*)?(?:->[^;{{}}()]*)?\{{", code):
        head = head_before(code, match.start())
        if not _NO_DECLARATION.search(head):
            parameters = [" ".join(parameter.partition("=")[0].split()) for parameter in split_list(match[2])]
            yield Definition(match[1], head, [] if parameters == ["void"] else parameters, match.end() - 1)


def placed_definitions(code: str, name: str | None = None) -> Iterator[tuple[Definition, list[str] | None, int]]:
    """Yield each of `definitions` with its namespaces and its end, in code that has no strings or directives either.

    An unnamed namespace has an empty name, and a function inside a class has None for them all.
    """
    defined = {definition.body_start: definition for definition in definitions(code, name)}
    opened: list[int] = []
    for brace in re.finditer(r"[{}]", code):
        if brace[0] == "{":
            opened.append(brace.start())
        elif opened and (definition := defined.get(opened.pop())):
            scopes = [re.search(r"\b(namespace|extern)\b\s*([\w:]*)\s*$", head_before(code, at)) for at in opened]
            names = [part for scope in scopes if scope and scope[1] == "namespace" for part in scope[2].split("::")]
            yield definition, names if all(scopes) else None, brace.end()
