"""Which functions a host function can come to, from the references in its object files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _references(path: Path) -> dict[object, set[object]]:
    """What each symbol and each section leads to. Symbols are known by name, and sections by file and number."""
    from elftools.elf.elffile import ELFFile

    leads: dict[object, set[object]] = defaultdict(set)
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        symbols = [(each.name, each["st_shndx"]) for each in elf.get_section_by_name(".symtab").iter_symbols()]
        for name, section in symbols:
            if name and isinstance(section, int):
                leads[name].add((path, section))
                leads[path, section].add(name)
        for table in elf.iter_sections("SHT_RELA"):
            for name, section in (symbols[each["r_info_sym"]] for each in table.iter_relocations()):
                leads[path, table["sh_info"]].add(name or (path, section))
    return leads


def reached_from(root: str, objects: Sequence[Path]) -> set[str]:
    """Each function has a section of its own. A kernel is there under its own name, as the stub that launches it."""
    tables = list(map(_references, objects))
    reached: set[object] = set()
    waiting: set[object] = {root}
    while waiting:
        reached |= waiting
        waiting = {target for table in tables for each in waiting for target in table.get(each, ())} - reached
    return {each for each in reached if isinstance(each, str)}
