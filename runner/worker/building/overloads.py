"""The functions that a source declares under one name. They are found by reading; the compiler checks the choice."""

import re

from runner.protocol import KernelSource
from runner.worker.building.program import own_code
from runner.worker.building.types import split_list

_NO_DECLARATION = re.compile(r"^\s*$|\b(return|else|do|if|for|while|case)\b|[=(,.]\s*$|->\s*$")


def overloads(source: KernelSource) -> list[list[str]]:
    """The parameters of each function that the entry could mean, as the source spells them."""
    name, bracket, _ = source.entry.partition("<")
    pattern = rf"\b{re.escape(name.rpartition('::')[2].strip())}\s*\(((?:[^()]|\([^()]*\))*)\)\s*(?:noexcept\s*)?\{{"
    code, found = own_code(source), []
    for match in re.finditer(pattern, code):
        head = re.split(r"[;{}]|#.*\n", code[max(0, match.start() - 1000) : match.start()])[-1]
        is_kernel, is_template = "__global__" in head, bool(re.search(r"\btemplate\b", head))
        if not _NO_DECLARATION.search(head) and is_kernel != source.host and is_template == bool(bracket):
            parameters = [" ".join(each.partition("=")[0].split()) for each in split_list(match[1])]
            found.append([] if parameters == ["void"] else parameters)
    return found


def other_readings(source: KernelSource) -> list[KernelSource]:
    """What an entry that names no single function may mean: the one overload that takes as many arguments as are
    given, or a template whose parameters all have defaults."""
    if source.parameters is not None:
        return []
    fitting = [parameters for parameters in overloads(source) if len(parameters) == source.arity]
    if len(fitting) == 1:
        return [source.model_copy(update={"parameters": ", ".join(fitting[0])})]
    template = source.model_copy(update={"entry": f"{source.entry}<>"})
    return [template] if not fitting and "<" not in source.entry and overloads(template) else []
