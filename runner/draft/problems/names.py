"""The names that a problem's own get in a config, in Python and on disk, and its expressions over them."""

import ast
import copy
import re
from collections.abc import Collection, Iterable, Mapping

from runner.config.benchmark import PLACE_NAMES
from runner.draft.draft import _RESERVED
from runner.errors import BadValue, shorten, suggest
from runner.expressions import parse

# What means something to the python kind, to a report, or to the Python that is written.
_TAKEN = {*_RESERVED, *PLACE_NAMES, "autograd", "compile", "calls", "steps", "inputs", "module", "device", "torch",
          "harness", "reference", "custom", "float", "min", "max", "abs", "workload", "SAVED", "atol", "rtol",
          "matched_ratio", "error_cap", "allow_negative_inf", "__debug__"}  # fmt: skip
_MAX_LENGTH = 100
_ARITHMETIC = (ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod,
               ast.Pow, ast.UAdd, ast.USub)  # fmt: skip
_CONDITION = (ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.Not, ast.Subscript, ast.Slice, ast.Tuple, ast.List)
_READERS = ("shape", "ndim", "item", "numel", "size", "dim", "sum", "min", "max", "all", "any")  # of a tensor


def label(name: str, taken: set[str], others: str = "-") -> str:
    """Claim a name for a benchmark, a variant or a folder. It differs from those in `taken` by more than its case."""
    stem = re.sub(rf"[^\w{others}]+", "_", name, flags=re.ASCII)[:_MAX_LENGTH]
    if not stem[0].isalpha() or stem.lower() in ("true", "false", "null", "yes", "no", "on", "off"):
        stem = f"_{stem}"
    claimed = next(
        new for new in (stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))) if new.lower() not in taken
    )
    taken.add(claimed.lower())
    return claimed


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """Give each name an identifier that means nothing else. One that is such already stays as it is."""
    stems = {}
    for name in names:
        stem = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)[:_MAX_LENGTH]
        stems[name] = re.sub(r"^dtype(?=_|$)|(?<=_)dtype$", "type", stem)
    claimed: dict[str, str] = {}
    for name in sorted(stems, key=lambda name: stems[name] != name):
        stem = stems[name]
        while stem in _TAKEN or stem in claimed.values():
            stem += "_"
        claimed[name] = stem
    return claimed


def _is_allowed(node: ast.AST, is_condition: bool) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    if isinstance(node, ast.Attribute):
        return is_condition and node.attr in _READERS
    if isinstance(node, ast.Call):
        is_known = isinstance(node.func, ast.Attribute) or getattr(node.func, "id", "") in ("min", "max", "abs")
        return is_condition and is_known
    return isinstance(node, _ARITHMETIC) or (is_condition and isinstance(node, _CONDITION))


def translated(text: str, known: Collection[str], renamed: Mapping[str, str], is_condition: bool = False) -> str:
    """Spell an expression anew from its syntax tree, so that it is one to kernrig and Python alike. Raises BadValue."""
    tree = copy.deepcopy(parse(text))
    called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if not _is_allowed(node, is_condition):
            what = "a plain condition" if is_condition else "arithmetic"
            raise BadValue(f"{shorten(text)} is more than {what}")
        if isinstance(node, ast.Name) and id(node) not in called:
            if node.id not in known:
                raise BadValue(f"unknown name '{node.id}'. {suggest(node.id, known)}".strip())
            node.id = renamed[node.id]
    return ast.unparse(tree)
