"""The translation units of a source. Its files are one unit, unless -rdc=true asks for them to be linked."""

import re

from runner.protocol import KernelSource
from runner.worker.building.overloads import overloads
from runner.worker.building.program import own_code

_HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl")


def units_of(source: KernelSource) -> list[KernelSource]:
    """The one that has the entry comes first. A header among the files is included before each file after it."""
    if not source.is_relocatable:
        return [source]
    headers: list[str] = []
    units: list[list[str]] = []
    for path in source.files:
        if path.endswith(_HEADER_SUFFIXES):
            headers.append(path)
        else:
            units.append([*headers, path])
    if len(units) < 2:
        return [source]
    units[-1] += [path for path in headers if path not in units[-1]]
    name = re.escape(source.entry.partition("<")[0].rpartition("::")[2].strip())

    def claim(unit: KernelSource) -> tuple[bool, bool]:
        """Whether it defines the entry, and whether it names it at all, as a declaration or a macro does."""
        return bool(overloads(unit)), bool(re.search(rf"\b{name}\b", own_code(unit)))

    return sorted((source.model_copy(update={"files": tuple(files)}) for files in units[::-1]), key=claim, reverse=True)
