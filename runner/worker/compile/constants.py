"""The values of a source's integer macros and constexprs, which its own compiler works out."""

import re

from runner.plan.definitions import DIRECTIVE, placed_definitions, without_comments_and_strings
from runner.protocol import KernelSource, Signature
from runner.worker.compile.toolkit import CompileError
from runner.worker.compile.translation_unit import own_code

CONSTANT_LINES = "kernrig-constant-"  # and a name. The compiler's messages about it have this in place of a file's.
_LENDS_NAMES = re.compile(r"\binline\s+namespace\b|\bnamespace\s*\{|\bnamespace\s+\w+\s*=")  # beside `using`

# As an argument, a macro such as `1, 2` is refused. A template takes only a constant, and one that fits.
_TEMPLATES = """
template <class kernrig_T>
__host__ __device__ constexpr kernrig_T kernrig_one(kernrig_T kernrig_v) { return kernrig_v; }
template <long long kernrig_N, bool kernrig_fits> struct kernrig_integer {
  static_assert(kernrig_fits, "it is beyond int64");
  static constexpr long long kernrig_value = kernrig_N;
};
"""


def _namespaces_of_entry(source: KernelSource) -> list[str]:
    """The namespaces in which the entry is defined. No symbol can tell yet, since `template` may need the values."""
    code = DIRECTIVE.sub("", without_comments_and_strings(own_code(source)))
    *scopes, name = (part.strip() for part in source.entry.partition("<")[0].split("::"))
    declared = set(re.findall(r"\w+", " ".join(re.findall(r"\bnamespace\s+([\w:\s]+)[{=]", code))))
    written = [scope for scope in scopes if scope in declared]
    used = re.findall(rf"\busing\s+(?:namespace\s+([\w:]+)|[\w:]*::({re.escape(name)})\b)", code)
    if not ({*declared, name} & {*re.findall(r"\w+", str(used))} or _LENDS_NAMES.search(code)):
        return written
    homes = {
        (*namespaces, *(scope for scope in re.findall(r"(\w+)::(?=(?:\w+::)*$)", function.head) if scope in declared))
        for function, namespaces, _ in placed_definitions(code, name)
        if namespaces is not None
    }
    if len(homes) == 1:
        return [*homes.pop()]
    if scopes and (not homes or tuple(written) in homes):
        return written
    raise CompileError(
        f"the namespace of entry '{source.entry}' is not clear, so neither is the value of {source.constants[0]}. "
        f"Write the entry in full, as NAMESPACE::{name} or ::{name}"
    )


def constant_lines(source: KernelSource) -> str:
    """The lines that put each value into the PTX. A name is looked up from the entry's namespace outward."""
    namespaces, lines = _namespaces_of_entry(source), [_TEMPLATES]
    opening = " ".join(f"namespace {namespace} {{" for namespace in namespaces)
    path = "::".join(["", *filter(None, namespaces), ""])
    for index, name in enumerate(source.constants):
        whole = f"(kernrig_one({name}) | 0)"  # which no fraction can be part of
        value = f"kernrig_integer<(long long){whole}, ({whole} > 0) == ((long long){whole} > 0)>::kernrig_value"
        lines.append(f'#line 1 "{CONSTANT_LINES}{name}"')
        lines.append(f"{opening} constexpr long long kernrig_known_{index} = {value}; {'}' * len(namespaces)}")
        lines.append(f'extern "C" {{ __device__ long long kernrig_constant_{index} = {path}kernrig_known_{index}; }}')
    return "\n".join(lines)


def constants_signature(source: KernelSource, ptx: str) -> Signature:
    """Read the values from the PTX."""
    values = {}
    for index, name in enumerate(source.constants):
        (written,) = re.findall(rf"\.[ub]64\s+kernrig_constant_{index}\b\s*(?:=\s*(-?\w+))?\s*;", ptx)
        values[name] = (int(written or "0", 0) + 2**63) % 2**64 - 2**63
    return Signature(constants=values)
