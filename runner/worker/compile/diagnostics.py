"""Turning a compiler's log into a message that names the cause."""

import re
from typing import NamedTuple

from runner.plan.definitions import SETUP_ARITY
from runner.protocol import KernelSource
from runner.worker.compile.constants import CONSTANT_LINES
from runner.worker.compile.signature import demangle, overloads
from runner.worker.compile.toolkit import CompileError, NoCompiler, Rejected
from runner.worker.compile.translation_unit import ENTRY_LINES, GLOBALS_LINES, REPLACED, own_code

_MAX_LINES = 12
_NOISE = re.compile(
    r"\s*((ptxas|nvlink)\s+info|\d+ bytes stack frame|\d+ (catastrophic )?errors? detected|Remark:|Compilation t)"
)
_LINKER = r"\S*\bld(?:\.\w+)?: "  # whose complaints do not say that they are errors
_MESSAGE_START = re.compile(rf"^(?=\S.*\b(?:[Ee]rror|warning|fatal)\b|{_LINKER})", re.MULTILINE)
_ERROR = re.compile(rf"(?!.*\bwarning\b ?[:# ])(?:{_LINKER})|.*\b([Ee]rror|fatal)\b ?[:# ]")
_IN_OUR_LINES = re.compile(rf"{ENTRY_LINES}|__nv_name_map|.*/launcher\.h")
_OWN_NAME = re.compile(rf"kernrig_|{ENTRY_LINES}|{GLOBALS_LINES}")
# The library that defines a function, by a pattern for the start of its name. The first that fits counts.
_FROM_LIBRARY = {
    "cublasLt": "cublasLt", "cublas": "cublas", "cusparse": "cusparse", "cusolver": "cusolver", "cufft": "cufft",
    "curand": "curand", "cudnn": "cudnn", "nccl": "nccl", "cu[A-Z]": "cuda",
}  # fmt: skip


class _Diagnosis(NamedTuple):
    message: str
    quotes_log: bool = False  # no cause is known, so the message is the compiler's own errors


def _errors_in(log: str) -> list[str]:
    """The errors in a log, each with the lines that belong to it."""
    text = "\n".join(line for line in log.splitlines() if line.strip() and not _NOISE.match(line))
    return [part.rstrip() for part in _MESSAGE_START.split(text) if _ERROR.match(part)]


def excerpt(log: str) -> str:
    """The first errors, without their lines about kernrig's own code. A log that names no error shows its end."""
    lines = []
    for first, *more in map(str.splitlines, _errors_in(log)):
        lines += [first, *(line for line in more if not _OWN_NAME.search(line))]
    lines = lines or log.strip().splitlines()[-_MAX_LINES:]
    return "\n".join(line[:300] for line in lines[:_MAX_LINES])


def _cause_of(error: str) -> str:
    """An error's first line, without its file and line number."""
    return re.sub(r"^.*?error[^:\n]*:\s*", "", error.partition("\n")[0])


def _library_of(function: str) -> str | None:
    return next((library for start, library in _FROM_LIBRARY.items() if re.match(start, function)), None)


def link_problem(log: str) -> str | None:
    """The cause and the cure of a linker's failure, or None if the log shows none."""
    if absent := re.search(r"cannot find -l([^\s:]+)", log):
        return f"there is no library {absent[1]}. Install it, or name its folder with -L in `options`"
    if twice := re.search(r"[Mm]ultiple definition of [`‘']([^'’]*)", log):
        return f"{demangle(twice[1])} is defined in more than one file. Make it static or inline, or leave a file out"
    if extern := re.search(r"Unresolved extern function '([^']*)", log):
        return f"nothing defines {demangle(extern[1])}. Add the file that has the definition to `source`"
    undefined = re.findall(r"[Uu]ndefined reference to [`‘']([^'’]*)", log)
    if not undefined:
        return None
    names = list(dict.fromkeys(map(demangle, undefined)))
    libraries = set(map(_library_of, names))
    if None in libraries:
        cure = "Add the file that has the definition to `source`, or its library to `libraries`"
    else:
        cure = f"Add {', '.join(sorted(map(str, libraries)))} to `libraries`"
    return f"nothing defines {', '.join(names[:5])}. {cure}"


def macro_replaced(macro: str) -> str:
    """The message for a macro under `defines` that the source defines again."""
    cure = f"Put #ifndef {macro} round it, and take out any #undef"
    return f"the source has a #define of its own for {macro}, which replaces the one that the config gives. {cure}"


def not_a_kernel(source: KernelSource) -> str:
    """The message for an entry that has a `launch`, but is no kernel."""
    return f"entry '{source.entry}' is no __global__ function. For a host function, take `launch` out"


def _bad_entry(source: KernelSource, errors: list[str]) -> str:
    """The message for errors that lie only in kernrig's lines about the entry."""
    text = "\n".join(errors)
    if "must be configured" in text:
        if source.arity == SETUP_ARITY:
            return f"'{source.entry}' is a kernel, but `setup` must be a host function. Write one that launches it"
        return f"entry '{source.entry}' is a kernel, so it needs launch: {{grid: ..., block: ...}}"
    if not source.host and re.search(
        r"undefined in device code|__host__ function|address of a __global__|dynamic initialization", text
    ):
        return not_a_kernel(source)
    if len(candidates := overloads(source)) > 1:
        name = source.entry.partition("<")[0]
        written = " or ".join(f"{name}({', '.join(parameters)})" for parameters in candidates)
        return f"entry '{source.entry}' is overloaded. Write it in quotes with its parameters: {written}"
    code = own_code(source)
    pattern = r"__global__\s+(?:(?:void|static|inline)\s+|__\w+__\s*\([^)]*\)\s*)+(\w+)"
    if source.host:
        pattern = r"(?m)^(?![^(\n]*__(?:global|device)__)\w[^;(){}=\n]*[\s*&](?!main\b)(\w+)\s*\([^;{]*\{"
    names = list(dict.fromkeys(re.findall(pattern, code)))
    listed = f" The source defines: {', '.join(names[:40])}." if names else ""
    what = "host function" if source.host else "kernel"
    cause = next((f" ({cause})" for cause in map(_cause_of, errors) if "kernrig" not in cause), "")
    return f"entry '{source.entry}' names no single {what}{cause}. Check entry and template.{listed}"


def only_the_entry_fails(log: str) -> bool:
    """Whether the user's code compiled, and only kernrig's lines about the entry did not."""
    errors = _errors_in(log)
    return bool(errors) and REPLACED not in log and all(map(_IN_OUR_LINES.match, errors))


def _diagnose(source: KernelSource, log: str) -> _Diagnosis:
    """Find the cause of a failure in one compiler's log."""
    if problem := link_problem(log):
        return _Diagnosis(f"the {'host function' if source.host else 'kernel'} does not link: {problem}")
    if macro := re.search(rf'failed\W+(?:with "|){REPLACED} (\w+)', log):
        return _Diagnosis(macro_replaced(macro[1]))
    errors = _errors_in(log)
    # An error in one of kernrig's templates names the line that it was for further down.
    constants = [re.search(rf"{CONSTANT_LINES}(\w+)", error) for error in errors]
    if errors and constants[0]:
        return _Diagnosis(
            f"unknown name '{constants[0][1]}'. It is no axis, tensor or `let` name, and no integer macro or constexpr "
            f"outside the source's functions ({_cause_of(errors[0])}). Text needs quotes of its own"
        )
    in_users_code = [
        error for error in errors if not _IN_OUR_LINES.match(error) and not error.startswith(GLOBALS_LINES)
    ]
    if errors and not in_users_code:
        if errors[0].startswith(GLOBALS_LINES):
            cause = _cause_of(errors[0])
            return _Diagnosis(f"`globals` names something that is no __constant__ or __device__ variable: {cause}")
        return _Diagnosis(_bad_entry(source, errors))
    lines = [f"the {'source' if source.host else 'kernel'} does not compile:"]
    lines += excerpt("\n".join(in_users_code) or log).splitlines()
    if absent := re.search(r"fatal error: (\S+): No such file", log):
        library = re.match(r"cu(blas|sparse|solver|fft|rand|dnn)", absent[1])
        cure = f"Install nvidia-{library[0]} with pip, or name" if library else "Name"
        lines.append(f"{cure} the folder that holds {absent[1]} with -I in `options`.")
    return _Diagnosis("\n".join(lines), quotes_log=True)


def combined_error(source: KernelSource, failures: dict[str, Rejected | NoCompiler]) -> Exception:
    """The one error to raise when every compiler has failed or is missing."""
    logs = {compiler: str(failure) for compiler, failure in failures.items() if isinstance(failure, Rejected)}
    if not logs:
        return NoCompiler(str(next(iter(failures.values()))))
    nvrtc_log = logs.get("nvrtc", "")
    if "nvcc" not in logs:
        message, quotes_log = _diagnose(source, nvrtc_log)
        reached_ptxas = any(line.startswith("ptxas") for line in message.splitlines())
        if quotes_log and not reached_ptxas:
            message += "\nNVRTC takes no host code and no host headers, which nvcc does"
            message += f", but {failures['nvcc']}" if "nvcc" in failures else ". Try compiler: auto"
        return CompileError(message)
    message, quotes_log = _diagnose(source, logs["nvcc"])
    # Code that was written for NVRTC fails in nvcc for other reasons than its real fault.
    nvrtc_errors = _errors_in(nvrtc_log)
    is_host_code = any(word in nvrtc_log for word in ("catastrophic", "launch", "unrecognized option"))
    if quotes_log and nvrtc_errors and not is_host_code and _cause_of(nvrtc_errors[0]) not in logs["nvcc"]:
        message += f"\nThat is from nvcc. With NVRTC, {_diagnose(source, nvrtc_log).message}"
    return CompileError(message)
