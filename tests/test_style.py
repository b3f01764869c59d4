"""The source keeps to the field's words, and the manual names files that exist."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "runner").rglob("*.py")}
NODES = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree)]


def test_no_value_is_called_each_or_found():
    names = [(path, node, getattr(node, field, None)) for path, node in NODES for field in ("id", "arg", "attr")]
    assert [f"{path}:{node.lineno}" for path, node, name in names if str(name).strip("_") in ("each", "found")] == []


def test_no_docstring_opens_by_pointing_at_something_else():
    documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    texts = [(path, ast.get_docstring(node) or "") for path, node in NODES if isinstance(node, documented)]
    opener = re.compile(r"(It|Its|They|Those|These|Likewise|None|With|Also|So|Only|Without|For|As|By|Since|If)\b")
    assert [(str(path), text) for path, text in texts if opener.match(text)] == []


@pytest.mark.parametrize(("page", "least"), [("architecture.md", 40), ("contributing.md", 10)])
def test_every_file_that_a_page_for_contributors_names_exists(page, least):
    named = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / page).read_text())
    assert len(named) > least
    assert [name for name in named if not (ROOT / name).exists() and not (ROOT / "runner" / name).exists()] == []
