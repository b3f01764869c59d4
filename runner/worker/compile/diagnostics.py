"""From a compiler's log to a message that names the cause."""

import re

from runner.protocol import KernelSource
from runner.worker.compile.program import ENTRY_LINES, GLOBALS_LINES, REPLACED, own_code
from runner.worker.compile.signature import demangle, overloads

_MAX_LINES = 12
_NOISE = re.compile(
    r"\s*((ptxas|nvlink)\s+info|\d+ bytes stack frame|\d+ (catastrophic )?errors? detected|Remark:|Compilation t)"
)
_LINKER = r"\S*\bld(?:\.\w+)?: "  # whose complaints do not say that they are errors
_STARTS = re.compile(rf"^(?=\S.*\b(?:[Ee]rror|warning|fatal)\b|{_LINKER})", re.MULTILINE)
_ERROR = re.compile(rf"(?!.*\bwarning\b ?[:# ])(?:{_LINKER})|.*\b([Ee]rror|fatal)\b ?[:# ]")
_OURS = re.compile(rf"{ENTRY_LINES}|__nv_name_map|.*/launcher\.h")
_OWN_NAME = re.compile(rf"kernrig_|{ENTRY_LINES}|{GLOBALS_LINES}")
_FROM_LIBRARY = {"cublasLt": "cublasLt", "cublas": "cublas", "cusparse": "cusparse", "cusolver": "cusolver"}
_FROM_LIBRARY |= {"cufft": "cufft", "curand": "curand", "cudnn": "cudnn", "nccl": "nccl", "cu[A-Z]": "cuda"}


def errors_in(log: str) -> list[str]:
    """Each error with the lines that belong to it."""
    text = "\n".join(line for line in log.splitlines() if line.strip() and not _NOISE.match(line))
    return [part.rstrip() for part in _STARTS.split(text) if _ERROR.match(part)]


def excerpt(log: str) -> str:
    """The first errors, without their lines about kernrig's own code. A log that names no error shows its end."""
    lines = []
    for first, *more in map(str.splitlines, errors_in(log)):
        lines += [first, *(line for line in more if not _OWN_NAME.search(line))]
    lines = lines or log.strip().splitlines()[-_MAX_LINES:]
    return "\n".join(line[:300] for line in lines[:_MAX_LINES])


def cause_of(error: str) -> str:
    return re.sub(r"^.*?error[^:\n]*:\s*", "", error.partition("\n")[0])


def unlinked(log: str) -> str | None:
    if absent := re.search(r"cannot find -l([^\s:]+)", log):
        return f"there is no library {absent[1]}. Install it, or name its folder with -L in `options`"
    if twice := re.search(r"[Mm]ultiple definition of [`‘']([^'’]*)", log):
        return f"{demangle(twice[1])} is defined in more than one file. Make it static or inline, or leave a file out"
    if extern := re.search(r"Unresolved extern function '([^']*)", log):
        return f"nothing defines {demangle(extern[1])}. Add the file that has the definition to `source`"
    if not (names := list(dict.fromkeys(map(demangle, re.findall(r"[Uu]ndefined reference to [`‘']([^'’]*)", log))))):
        return None
    needed = {next((lib for start, lib in _FROM_LIBRARY.items() if re.match(start, name)), None) for name in names}
    cure = "Add the file that has the definition to `source`, or its library to `libraries`"
    if None not in needed:
        cure = f"Add {', '.join(sorted(map(str, needed)))} to `libraries`"
    return f"nothing defines {', '.join(names[:5])}. {cure}"


def replaced(macro: str) -> str:
    cure = f"Put #ifndef {macro} round it, and take out any #undef"
    return f"the source has a #define of its own for {macro}, which replaces the one that the config gives. {cure}"


def not_a_kernel(source: KernelSource) -> str:
    return f"entry '{source.entry}' is no __global__ function. For a host function, take `launch` out"


def _bad_entry(source: KernelSource, errors: list[str]) -> str:
    text = "\n".join(errors)
    if "must be configured" in text:
        return f"entry '{source.entry}' is a kernel, so it needs launch: {{grid: ..., block: ...}}"
    if not source.host and re.search(
        r"undefined in device code|__host__ function|address of a __global__|dynamic initialization", text
    ):
        return not_a_kernel(source)
    if len(found := overloads(source)) > 1:
        written = " or ".join(f"{source.entry.partition('<')[0]}({', '.join(each)})" for each in found)
        return f"entry '{source.entry}' is overloaded. Write it in quotes with its parameters: {written}"
    code = own_code(source)
    pattern = r"__global__\s+(?:(?:void|static|inline)\s+|__\w+__\s*\([^)]*\)\s*)+(\w+)"
    if source.host:
        pattern = r"(?m)^(?![^(\n]*__(?:global|device)__)\w[^;(){}=\n]*[\s*&](?!main\b)(\w+)\s*\([^;{]*\{"
    names = list(dict.fromkeys(re.findall(pattern, code)))
    listed = f" The source defines: {', '.join(names[:40])}." if names else ""
    what = "host function" if source.host else "kernel"
    cause = next((f" ({cause})" for cause in map(cause_of, errors) if "kernrig" not in cause), "")
    return f"entry '{source.entry}' names no single {what}{cause}. Check entry and template.{listed}"


def only_the_entry_fails(log: str) -> bool:
    errors = errors_in(log)
    return bool(errors) and REPLACED not in log and all(map(_OURS.match, errors))


def explain(source: KernelSource, log: str) -> str:
    if problem := unlinked(log):
        return f"the {'host function' if source.host else 'kernel'} does not link: {problem}"
    if macro := re.search(rf'failed\W+(?:with "|){REPLACED} (\w+)', log):
        return replaced(macro[1])
    errors = errors_in(log)
    own = [error for error in errors if not _OURS.match(error) and not error.startswith(GLOBALS_LINES)]
    if errors and not own:
        if errors[0].startswith(GLOBALS_LINES):
            return f"`globals` names something that is no __constant__ or __device__ variable: {cause_of(errors[0])}"
        return _bad_entry(source, errors)
    lines = excerpt("\n".join(own) or log).splitlines()
    if absent := re.search(r"fatal error: (\S+): No such file", log):
        is_nvidias = re.match(r"cu(blas|sparse|solver|fft|rand|dnn)", absent[1])
        cure = f"Install nvidia-{is_nvidias[0]} with pip, or name" if is_nvidias else "Name"
        lines.append(f"{cure} the folder that holds {absent[1]} with -I in `options`.")
    return "\n".join([f"the {'source' if source.host else 'kernel'} does not compile:", *lines])
