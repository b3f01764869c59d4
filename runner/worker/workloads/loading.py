"""Finding the functions that a benchmark names."""

import hashlib
import importlib.util
import pkgutil
import sys
from functools import reduce
from pathlib import Path
from typing import Any


def _load_file(path: Path) -> Any:
    # A name of its own, so that a user's softmax.py or copy.py shadows nothing.
    name = f"_kernrig_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _search(str(path.parent))
        # Not through the bytecode cache, which misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return sys.modules[name]


def _search(folder: str) -> None:
    if folder not in sys.path:
        # Late, so that a file named like a library does not break torch's own lazy imports.
        sys.path.append(folder)


def load(reference: str, folder: str | None) -> Any:
    """`file.py:name`, `package.module:name` or a dotted name. Modules are also looked for in `folder`."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        return reduce(getattr, name.split("."), _load_file(Path(place)))
    top = reference.replace(":", ".").partition(".")[0]
    if folder and top not in sys.modules and top not in sys.stdlib_module_names:
        # The copy beside the YAML wins over an installed one, or two checkouts would measure the same code.
        sys.path.insert(0, folder)
        try:
            importlib.import_module(top)
        finally:
            sys.path.remove(folder)
    if folder:
        _search(folder)
    return pkgutil.resolve_name(reference)
