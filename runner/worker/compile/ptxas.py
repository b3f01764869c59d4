"""The resources of compiled kernels, from the reports that `ptxas -v` and `nvlink -v` leave in a compiler's log."""

import re

from runner.occupancy import ARCHITECTURES
from runner.results.records import CompiledKernel
from runner.worker.compile.ptx import Ptx, plain_name

_ENTRY = re.compile(r"Compiling entry function '([^']+)' for 'sm_(\d+)")
_FRAME = re.compile(r"Function properties for (\S+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores")
_LINKED = re.compile(r"Function properties for '([^']+)':\nnvlink info\s*: (used [^\n]*)")
_LINKS_RESERVED = 90  # for this architecture alone, nvlink counts the driver's shared memory, which ptxas leaves out


def runs_on(built_for: int, capability: int) -> bool:
    """Whether a GPU of this compute capability runs machine code that was built for that one."""
    return built_for // 10 == capability // 10 and built_for <= capability


def _amount(report: str, *units: str) -> int:
    return max(map(int, re.findall(rf"(\d+) (?:{'|'.join(units)})", report)), default=0)


def _kernel_name(symbol: str) -> str:
    """A kernel's name in the source, with its template arguments and without its parameters."""
    name, depth = plain_name(symbol).removeprefix("void "), 0
    for index in reversed(range(len(name))):
        depth += (name[index] == ")") - (name[index] == "(")
        if not depth:
            return name[:index] if name[index] == "(" else name
    return name


def read_kernels(log: str, ptx: Ptx, capability: int) -> dict[str, CompiledKernel]:
    """Read each kernel's resources, with those of all that it calls, by its symbol.

    A kernel is described as on a GPU of this compute capability, unless it was built for one of another generation.
    The figures are static: a spill store in a loop counts once, and so does the frame of a recursive function. Nsight
    may show 16 registers where ptxas reports fewer.
    """
    _, *parts = _ENTRY.split(log)  # the functions that a kernel calls are reported after it
    reports = zip(parts[::3], map(int, parts[1::3]), parts[2::3], strict=True)
    linked = dict(_LINKED.findall(log))
    spills = {symbol: int(stores) for symbol, _, stores in _FRAME.findall(log)}
    stacks = {symbol: int(frame) for symbol, frame, _ in _FRAME.findall(log)}
    kernels = {}
    for symbol, built_for, report in sorted(reports, key=lambda entry: (runs_on(entry[1], capability), entry[1])):
        called = ptx.reached_from([symbol]) if symbol in ptx.functions else []
        frames, own = _FRAME.findall(report), re.search(r"Used \d+ registers.*", report)
        if not (frames and own):  # a report in another form must not read as zeros
            continue
        if symbol in linked:
            used, spill_bytes = linked[symbol], sum(spills.get(name, 0) for name in called)
            shared_bytes, local_bytes = _amount(used, "bytes smem"), _amount(used, "stack")
            local_bytes = max([local_bytes, *(stacks.get(name, 0) for name in called)])  # nvlink has 0 for recursion
            if built_for == _LINKS_RESERVED:
                shared_bytes = max(0, shared_bytes - ARCHITECTURES[_LINKS_RESERVED].reserved_bytes)
        else:
            used = own[0]
            spill_bytes, shared_bytes = sum(int(stores) for _, _, stores in frames), _amount(used, "bytes smem")
            local_bytes = max([_amount(used, "bytes cumulative stack"), *(int(frame) for _, frame, _ in frames)])
        kernels[symbol] = CompiledKernel(
            name=_kernel_name(symbol),
            symbol=symbol,
            capability=capability if runs_on(built_for, capability) else built_for,
            registers=_amount(used, "registers"),
            shared_bytes=shared_bytes,
            local_bytes=local_bytes,
            spill_bytes=spill_bytes,
            barriers=_amount(used, "barriers"),
            uses_tensor_memory=any("tcgen05.alloc" in ptx.functions[name].body for name in called),
        )
    return dict(sorted(kernels.items()))
