"""The values of a source's integer macros and constexprs, which its own compiler works out."""

import re

from runner.protocol import KernelSource, Signature
from runner.worker.compile.translation_unit import own_code

CONSTANT_LINES = "kernrig-constant-"  # and a name. The compiler's messages about it have this in place of a file's.

# As an argument, a macro such as `1, 2` is refused. A template takes only a constant, and one that fits.
_TEMPLATES = """
template <class kernrig_T>
__host__ __device__ constexpr kernrig_T kernrig_one(kernrig_T kernrig_v) { return kernrig_v; }
template <long long kernrig_N, bool kernrig_fits> struct kernrig_integer {
  static_assert(kernrig_fits, "it is beyond int64");
  static constexpr long long kernrig_value = kernrig_N;
};
"""


def constant_lines(source: KernelSource) -> str:
    """The lines that put each value into the PTX. A name is looked up from the entry's namespace outward."""
    code, lines = own_code(source), [_TEMPLATES]
    scopes = re.findall(r"(\w+)\s*::", source.entry.partition("<")[0])
    namespaces = [scope for scope in scopes if re.search(rf"\bnamespace\s+(\w+\s*::\s*)*{scope}\b", code)]
    lines += [f"namespace {namespace} {{" for namespace in namespaces]
    for index, name in enumerate(source.constants):
        whole = f"(kernrig_one({name}) | 0)"  # which no fraction can be part of
        value = f"kernrig_integer<(long long){whole}, ({whole} > 0) == ((long long){whole} > 0)>::kernrig_value"
        lines.append(f'#line 1 "{CONSTANT_LINES}{name}"')
        lines.append(f'extern "C" {{ __device__ long long kernrig_constant_{index} = {value}; }}')
    return "\n".join([*lines, "}" * len(namespaces)])


def constants_signature(source: KernelSource, ptx: str) -> Signature:
    """Read the values from the PTX."""
    values = {}
    for index, name in enumerate(source.constants):
        (written,) = re.findall(rf"\.[ub]64\s+kernrig_constant_{index}\b\s*(?:=\s*(-?\w+))?\s*;", ptx)
        values[name] = (int(written or "0", 0) + 2**63) % 2**64 - 2**63
    return Signature(constants=values)
