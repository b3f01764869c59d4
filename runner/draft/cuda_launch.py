"""The guess at a CUDA kernel's launch: the file's own where it can be followed, and else one that covers the sizes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from runner.draft.cuda_file import THREADS, USUAL_THREADS, Function, Launch, as_python, without_casts
from runner.draft.draft import GUESS, TILE, Draft, Line
from runner.draft.launch_site import AS_LAUNCHED
from runner.errors import BadValue
from runner.expressions import Scope, names_in
from runner.occupancy import WARP_THREADS, warps_by_registers
from runner.protocol import Signature

_MAX_THREADS = 1024
_MAX_GRID_HEIGHT = 65535
_MAX_SHARED_BYTES = 48 * 1024  # on every architecture


def _whole_numbers(expression: Any, values: Mapping[str, Any]) -> list[int]:
    """Evaluate a grid or a block. What is not one to three positive integers gives none."""
    try:
        sizes = Scope(values).evaluate(expression)
    except BadValue:
        return []
    sizes = sizes if isinstance(sizes, list) else [sizes]
    return sizes if len(sizes) <= 3 and all(type(size) is int and size > 0 for size in sizes) else []


def _step(draft: Draft, kernel: Function, launch: Launch, axis: str, threads: Any) -> Any:
    """How many elements a block takes along an axis, by what its index is multiplied by. None is a whole row."""
    body = re.sub(r"\((blockIdx\.\w)\)", r" \1", without_casts(kernel.body))
    index = "|".join([rf"blockIdx\.{axis}", *re.findall(rf"(\w+)\s*=\s*blockIdx\.{axis}\s*[;,]", body)])
    factors = list(map("".join, re.findall(rf"\b(?:{index})\s*\*\s*\(?([\w.]+)|([\w.]+)\s*\*\s*(?:{index})\b", body)))
    for factor in factors:
        if factor.startswith("blockDim"):
            return threads
        if factor in draft.section("axes") and factor not in draft.sizes:  # one of the template's
            return factor
        if isinstance(value := launch.site.expression(as_python(factor)), int) and value > 0:
            return value
    return None if f"blockIdx.{axis}" in body and {*factors} <= {*draft.sizes} else threads


def _block_of_template(draft: Draft, dimensions: int, most_threads: int) -> list[Any]:
    """The block that a template's argument stands for, if one does. Any other would give a wrong answer."""
    for name, value in draft.values().items():
        if name not in draft.sizes and (THREADS if dimensions == 1 else TILE).search(name) and type(value) is int:
            return [name] * dimensions if WARP_THREADS <= value**dimensions <= most_threads else []
    return []


def add_launch(draft: Draft, kernel: Function, launch: Launch, signature: Signature) -> None:
    limits, lines, values = signature.limits, draft.section("launch"), draft.values()
    assert limits is not None
    registers = max((compiled.registers for compiled in signature.kernels), default=0)
    most_threads = min(limits.max_threads or _MAX_THREADS, WARP_THREADS * warps_by_registers(registers))
    grid, block, shared = map(launch.site.expression, [*launch.configuration, None, None, None][:3])
    threads, blocks = _whole_numbers(block, values), _whole_numbers(grid, values)

    dimensions = max(1, kernel.dimensions("threadIdx"))
    sides = _block_of_template(draft, dimensions, most_threads)
    if threads and math.prod(threads) <= most_threads and (not sides or threads == _whole_numbers(sides, values)):
        sides, comment = sides or (block if isinstance(block, list) else [block]), AS_LAUNCHED
    else:
        total = most_threads if limits.max_threads and dimensions == 1 else min(USUAL_THREADS, most_threads)
        sides, comment, blocks = sides or [int(total ** (1 / dimensions))] * dimensions, GUESS, []

    follows_sizes = not draft.sizes or names_in(grid) & {*draft.sizes}
    if limits.syncs_grid:
        lines["grid"] = Line("sm_count", f"{GUESS}: all blocks must fit on the GPU at once")
    elif blocks and follows_sizes and max(blocks[1:], default=0) <= _MAX_GRID_HEIGHT:
        lines["grid"] = Line(grid, AS_LAUNCHED)
    else:
        is_one_block = kernel.is_one_block and not limits.cluster and not limits.needs_cluster
        axes = "" if is_one_block else "xyz"[: kernel.dimensions("blockIdx") or 1]
        steps = [_step(draft, kernel, launch, axis, side) for axis, side in zip(axes, [*sides, 1, 1], strict=False)]
        lines["grid"] = draft.grid(steps)
    lines["block"] = Line(sides[0] if len(sides) == 1 else sides, comment)
    if limits.uses_dynamic_shared:
        is_known = comment == AS_LAUNCHED and 0 < sum(_whole_numbers(shared, values)) <= _MAX_SHARED_BYTES
        lines["shared"] = Line(shared, AS_LAUNCHED) if is_known else Line("16KiB", f"{GUESS}: for extern __shared__")
    if limits.needs_cluster and not limits.cluster:
        lines["cluster"] = Line(2, GUESS)
    if limits.syncs_grid:
        lines["cooperative"] = Line(True)
