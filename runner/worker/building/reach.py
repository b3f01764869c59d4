"""Which functions a host function can come to, from the references in its object file."""

from pathlib import Path
from typing import Any


def reached_from(root: str, path: Path) -> set[str]:
    """Each function has a section of its own. A kernel is there under its own name, as the stub that launches it."""
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        sections = list(elf.iter_sections())
        symbols = [(each.name, each["st_shndx"]) for each in elf.get_section_by_name(".symtab").iter_symbols()]
        references = {each["sh_info"]: each for each in sections if each["sh_type"] == "SHT_RELA"}
        names, places = set(), [place for name, place in symbols if name == root]
        for place in places:  # which grows
            for reference in references[place].iter_relocations() if place in references else ():
                name, target = symbols[reference["r_info_sym"]]
                names.add(name)
                if isinstance(target, int) and target not in places:
                    places.append(target)
    return names | {name for name, place in symbols if place in places}
