"""Finding a kind of benchmark by its name. Each is imported only when a config has it."""

import pkgutil
from functools import cache
from typing import Any

from runner.errors import BadValue, shorten, suggest

ENTRY_POINTS = "kernrig.kinds"
# These are written as entry points are. Reading every package's metadata would slow each start.
BUILT_IN_KINDS = {
    "python": "runner.kinds.python.kind:PythonKind",
    "cuda": "runner.kinds.cuda.kind:CudaKind",
    "triton": "runner.kinds.triton.kind:TritonKind",
    "collective": "runner.kinds.collective.kind:CollectiveKind",
    "pytest": "runner.kinds.suites.kind:PytestKind",
    "asv": "runner.kinds.suites.kind:AsvKind",
}


@cache
def installed_kinds() -> dict[str, str]:
    """The name and the entry point of every kind.

    A package cannot replace a built-in kind, since that would change what a config means.
    """
    from importlib.metadata import entry_points

    outside = {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINTS)}
    return BUILT_IN_KINDS | {name: place for name, place in outside.items() if name not in BUILT_IN_KINDS}


def load_failure(name: str, place: str, error: Exception) -> BadValue:
    """The error for a half of a kind that cannot be loaded. `place` is its `module:name`."""
    message = f"the kind '{name}' cannot be loaded from {place}: {type(error).__name__}: {error}"
    module = error.name if isinstance(error, ImportError) else None
    if module and module.startswith("runner.") and module != "runner.plugin":
        message += ". It imports an inner module of kernrig, and those have moved. Import only from runner.plugin"
    return BadValue(message)


@cache
def _load(name: str) -> Any:
    place = BUILT_IN_KINDS.get(name) or installed_kinds().get(name)
    if place is None:
        raise BadValue(f"{shorten(name)} is not a valid value. {suggest(name, installed_kinds())}")
    try:
        kind = pkgutil.resolve_name(place)()
        if not isinstance(kind.spec, type) or not isinstance(kind.builder, str):
            raise TypeError("`spec` must be a class, and `builder` the name of a function")
    except Exception as error:
        raise load_failure(name, place, error) from error
    return kind


def parse_kind(value: object) -> str:
    """A kind's name in its one spelling. It is refused unless the kind can be loaded."""
    name = str(value).strip().lower()
    _load(name)
    return name


def load_kind(name: object) -> Any:
    """The `runner.plan.kind.Kind` of a name. This layer needs only its `spec`."""
    return _load(parse_kind(name))
