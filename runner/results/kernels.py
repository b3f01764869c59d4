"""What follows from the record of a compiled kernel: its occupancy, metrics and remarks, and how it differs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import sub

from runner.occupancy import occupancy
from runner.results.records import CompiledKernel, Metrics
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged, counted

_MAX_NAME_LENGTH = 80
_NAMED_KERNELS = 3
_NAMED_CLASSES = 12
_MAX_LINES = 10
_FRAME_PADDING_BYTES = 16


@lru_cache(maxsize=1024)  # a plan may have a million cases
def launched(kernel: CompiledKernel, threads: int, dynamic_bytes: int) -> CompiledKernel:
    """Add to a kernel what follows from its launch."""
    shared_bytes = kernel.shared_bytes + dynamic_bytes
    fields: dict[str, object] = {"threads": threads, "shared_bytes": shared_bytes}
    fit = occupancy(kernel.capability, threads, kernel.registers, shared_bytes, kernel.barriers)
    if fit and not kernel.uses_tensor_memory:  # no compiler's report says how much of that a block takes
        fields |= {"blocks_per_sm": fit.blocks, "occupancy_pct": round(fit.percent, 2), "limited_by": fit.limited_by}
    return kernel.model_copy(update=fields)


def kernel_metrics(kernels: Sequence[CompiledKernel]) -> Metrics:
    """The metrics of a case's kernel. Several kernels have no figure in common."""
    if len(kernels) != 1:
        return {}
    (kernel,) = kernels
    metrics = {
        "registers": kernel.registers,
        "shared_bytes": kernel.shared_bytes if kernel.threads else None,  # a launch may add to it
        "local_bytes": kernel.local_bytes,
        "spill_bytes": kernel.spill_bytes,
        "occupancy_pct": kernel.occupancy_pct,
    }
    return {name: value for name, value in metrics.items() if value is not None}


def short_name(kernel: CompiledKernel) -> str:
    """A kernel's name. A long one, as a library's templates have, loses its namespaces and then its end."""
    name = kernel.name if len(kernel.name) <= _MAX_NAME_LENGTH else re.sub(r"\b\w+::", "", kernel.name)
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."


def remarks_on(kernels: Sequence[CompiledKernel]) -> list[CaseWarning]:
    """Say what the local memory is for, in the kernels that have the most, and which kernel cannot be launched."""
    unfit = [kernel for kernel in kernels if kernel.blocks_per_sm == 0][:_NAMED_KERNELS]
    remarks = [
        warning("cannot_launch", name=short_name(kernel), capability=kernel.capability, limits=limits_of(kernel))
        for kernel in unfit
    ]
    with_local = [kernel for kernel in kernels if kernel.local_bytes]
    for kernel in sorted(with_local, key=lambda kernel: -kernel.local_bytes)[:_NAMED_KERNELS]:
        name, local, spilled = short_name(kernel), kernel.local_bytes, kernel.spill_bytes
        if spilled:
            remarks.append(warning("spills", name=name, spilled=spilled, registers=kernel.registers, local=local))
        # Each slot that spills have in the frame is stored to at least once.
        if not spilled or local - spilled >= _FRAME_PADDING_BYTES:
            size = f"at least {local - spilled:,}" if spilled else f"{local:,}"
            remarks.append(warning("local_memory", name=name, size=size))
    return remarks


def limits_of(kernel: CompiledKernel) -> str:
    """The resources that keep a kernel's occupancy down. Nothing does at 100%."""
    words = {"warps": "block size", "blocks": "the number of blocks"}
    return "" if kernel.occupancy_pct == 100 else " and ".join(words.get(name, name) for name in kernel.limited_by)


def _occupancy(kernel: CompiledKernel) -> str:
    if kernel.occupancy_pct is None:
        return "unknown"
    return f"{kernel.occupancy_pct:.3g}%" + (f" (bound by {limits})" if (limits := limits_of(kernel)) else "")


def describe_kernel(kernel: CompiledKernel) -> str:
    """A kernel's resources and its occupancy, in one line."""
    shared = "shared" if kernel.threads else "static shared"
    text = (
        f"{counted(kernel.registers, 'register')}, {kernel.shared_bytes:,} B {shared}, {kernel.local_bytes:,} B local, "
        f"{kernel.spill_bytes:,} B spilled"
    )
    return f"{text}, occupancy {_occupancy(kernel)} on sm_{kernel.capability}" if kernel.threads else text


_RESOURCES: dict[str, Callable[[CompiledKernel], str]] = {
    "architecture": lambda kernel: f"sm_{kernel.capability}",
    "registers": lambda kernel: str(kernel.registers),
    "spills": lambda kernel: f"{kernel.spill_bytes:,} B",
    "local memory": lambda kernel: f"{kernel.local_bytes:,} B",
    "shared memory": lambda kernel: f"{kernel.shared_bytes:,} B",
    "threads of a block": lambda kernel: str(kernel.threads),
    "occupancy": _occupancy,
}
_OF_A_LAUNCH = ("shared memory", "threads of a block", "occupancy")


def _instruction_changes(old: dict[str, int], new: dict[str, int]) -> str:
    """The classes of instructions whose counts differ. One that comes or goes is first, and then the largest change."""
    counts = {name: (old.get(name, 0), new.get(name, 0)) for name in old | new if old.get(name) != new.get(name)}
    ranked = sorted(counts, key=lambda name: (name == "other", all(counts[name]), -abs(sub(*counts[name]))))
    changes = [f"{name} {counts[name][0]:,} -> {counts[name][1]:,}" for name in ranked]
    total = f"{sum(old.values()):,} -> {sum(new.values()):,} in all"
    if len(changes) > _NAMED_CLASSES:
        changes[_NAMED_CLASSES:] = [f"and {len(changes) - _NAMED_CLASSES} more"]
    return f"{total}; {', '.join(changes)}" if changes else ""


def _pair_differences(old: CompiledKernel, new: CompiledKernel) -> list[str]:
    lines = []
    unknown = () if bool(old.threads) == bool(new.threads) else _OF_A_LAUNCH
    shown = {name: (show(old), show(new)) for name, show in _RESOURCES.items() if name not in unknown}
    if changes := [f"{name} {before} -> {after}" for name, (before, after) in shown.items() if before != after]:
        lines.append(", ".join(changes))
    if old.instructions and new.instructions and old.sass_digest != new.sass_digest:
        if mix := _instruction_changes(old.instructions, new.instructions):
            lines.append(f"static instruction counts {mix}")
        else:
            lines.append("the machine code differs, with the same static instruction counts")
    return lines


def _by_name(kernels: Sequence[CompiledKernel]) -> dict[tuple[str, int], CompiledKernel]:
    """Key kernels by their names, and overloads by their order too."""
    seen: Counter[str] = Counter()
    keyed = {}
    for kernel in kernels:
        seen[kernel.name] += 1
        keyed[kernel.name, seen[kernel.name]] = kernel
    return keyed


def kernel_differences(old: Sequence[CompiledKernel], new: Sequence[CompiledKernel]) -> list[str]:
    """Say in sentences how the kernels of two cases differ. There are none unless both have kernels.

    Kernels are paired by name. If that leaves one on each side, the two are a pair as well.
    """
    if not (old and new):
        return []
    olds, news = _by_name(old), _by_name(new)
    pairs = [(olds[key], news[key]) for key in olds if key in news]
    gone = [olds[key] for key in olds if key not in news]
    added = [news[key] for key in news if key not in olds]
    if len(gone) == len(added) == 1:
        pairs.append((gone.pop(), added.pop()))
    lines = []
    for before, after in pairs:
        name = " -> ".join(dict.fromkeys(map(short_name, (before, after))))
        lines += [f"{name}: {line}." for line in _pair_differences(before, after)]
    lines += [f"{short_name(kernel)} is gone: {describe_kernel(kernel)}." for kernel in gone]
    lines += [f"{short_name(kernel)} is new: {describe_kernel(kernel)}." for kernel in added]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"Further differences: {len(lines) - _MAX_LINES}."]
    names = abridged(list(dict.fromkeys(map(short_name, new))), _NAMED_KERNELS)
    if not all(kernel.instructions for kernel in (*old, *new)):
        return [*(lines or [f"{names}: the same resources."]), "The instructions were not counted."]
    if not all(kernel.threads for kernel in (*old, *new)):
        return lines or [f"{names}: the same machine code. How it is launched is not known."]
    return lines or [f"{names}: the same resources and instructions."]
