"""All that kernrig uses of torch beyond its public interface.

Users choose their torch, so its version has no cap. Each function does without what a version lacks.
"""

import os
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from runner.carry.switches_internals import active_modes, describe_switches

_GRAPH_CACHES = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": ("torch._inductor.config", "fx_graph_cache"),
    "TORCHINDUCTOR_AUTOGRAD_CACHE": ("torch._functorch.config", "enable_autograd_cache"),
}
_TAG_MARK = "+kernrig-"


def operations_begun(group: Any) -> int:
    """How many operations this rank has begun in a group. 0 if it cannot be told: then blame rests on who waits."""
    try:
        return int(group._get_sequence_number_for_group()) if group is not None else 0
    except (AttributeError, RuntimeError):
        return 0


def set_default_group_timeout(timeout: timedelta) -> None:
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout


def free_cublas_workspaces() -> None:
    getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()


def changes_to(tensor: torch.Tensor) -> int:
    """How many ops have written to a tensor."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def hook_count(tensor: torch.Tensor) -> int:
    """How many hooks for the backward pass a tensor has."""
    return sum(len(getattr(tensor, name, None) or ()) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def autograd_leaves(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors in which a backward pass from `outputs` leaves gradients, with weights that only the code knows."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(nodes)
    for node in nodes:  # the list grows as it is walked
        unseen = {earlier for earlier, _ in node.next_functions if earlier} - seen
        seen |= unseen
        nodes += unseen
    return [node.variable for node in nodes if hasattr(node, "variable")]


def global_state() -> list[object]:
    """A snapshot of torch's switches and modes, and of what torch.compile has seen."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    compiled = {name: dict(counts) for name, counts in counters.items() if counts}
    return [describe_switches(), active_modes(), compiled]


@lru_cache(maxsize=1)
def _overridden_kernels(_count: int) -> set[str]:
    """Name torch's own kernels that Python has registered. There are thousands, so `_count` says when to look again."""
    keys = getattr(torch.library, "_impls", ())
    return {f"the kernel of {key}" for key in keys if key.startswith("aten/") and not key.endswith("/Meta")}


def interceptors() -> set[str]:
    """Name what changes torch's ops or modules for all their callers, though no variable has another value."""
    names = {f"torch's ops, through the mode {name}" for name in active_modes()}
    names.add(f"torch's default dtype with {torch.get_default_dtype()}")
    names |= {f"the number of threads with more than {count}" for count in range(1, torch.get_num_threads())}
    names |= _overridden_kernels(len(getattr(torch.library, "_impls", ())))
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        hooks = getattr(torch.nn.modules.module, f"_global_{kind}_hooks", {})
        names.update(f"every module's call, through the {kind} hook {number}" for number in hooks)
    return names


class CompileCounts(NamedTuple):
    """What torch.compile has done since its counts were cleared."""

    compiles: int  # of frames, each time anew
    graphs: int
    breaks: int
    given_up: int  # frames that run eagerly, since compiling them failed
    hit_limit: bool


def clear_compile_counts() -> None:
    from torch._dynamo.utils import counters

    counters.clear()


def compile_counts() -> CompileCounts:
    from torch._dynamo.utils import counters

    frames = counters["frames"]
    hit_limit = any(re.search("(recompile|cache_size)[_ ]limit", str(why)) for why in counters["unimplemented"])
    graphs = counters["stats"]["unique_graphs"]
    breaks = sum(counters["graph_break"].values())
    return CompileCounts(frames["total"], graphs, breaks, frames["total"] - frames["ok"], hit_limit)


def tag_graph_caches(tag: str) -> None:
    """Make `tag` part of the key of each cached graph, if the environment has turned such a cache on."""
    config = sys.modules.get("torch.compiler.config")
    if any(os.environ.get(variable) != "0" for variable in _GRAPH_CACHES) and hasattr(config, "cache_key_tag"):
        own = config.cache_key_tag.partition(_TAG_MARK)[0]  # type: ignore[union-attr]
        config.cache_key_tag = own + _TAG_MARK + tag  # type: ignore[union-attr]


def overruled_graph_caches() -> dict[str, str]:
    """The caches of graphs that code has turned on in vain, each with the variable that keeps it off."""
    overruled = {}
    for variable, (module, name) in _GRAPH_CACHES.items():
        config = sys.modules.get(module)
        override = getattr(getattr(config, "_config", {}).get(name), "user_override", None)
        if (override.get() if isinstance(override, ContextVar) else override) is True and not getattr(config, name):
            overruled[name] = variable
    return overruled


def took_cached_graph() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    hits = ("inductor", "fxgraph_cache_hit"), ("aot_autograd", "autograd_cache_hit")
    return any(counters.get(group, {}).get(name) for group, name in hits)


def allocated_bytes(work: Callable[[], object]) -> tuple[int, int] | None:
    """Run `work`, and give the most CPU memory that torch held at once, and what it held at the end, beyond the start.

    None if torch cannot tell. The legacy profiler is used since it leaves CUPTI alone.
    """
    autograd: Any = torch.autograd
    try:
        autograd._enable_profiler_legacy(autograd.profiler_legacy.profile(profile_memory=True).config())
    except (AttributeError, RuntimeError):
        return None
    try:
        work()
    finally:
        threads = autograd._disable_profiler_legacy()
    changes = [event for events in threads for event in events if event.kind() == "memory_alloc"]
    changes.sort(key=lambda event: event.start_us())
    held = list(accumulate((event.cpu_memory_usage() for event in changes), initial=0))
    return max(held), held[-1]


class HostEvent(NamedTuple):
    """An op or a call of Python that torch.profiler has recorded. `op` is the profiler's event, with the inputs."""

    name: str
    thread: int
    start_ns: int
    duration_ns: int
    op: Any | None


def host_events(session: Any) -> list[HostEvent]:
    """The ops and Python calls of a finished session. They come from its tree, since torch 2.11 lists only the ops."""
    ops = {event.correlation_id(): event for event in session.kineto_results.events()}
    events, waiting = [], session.kineto_results.experimental_event_tree()
    while waiting:
        node = waiting.pop()
        waiting += node.children
        op = ops[node.correlation_id] if node.tag.name == "TorchOp" else None
        if node.tag.name in ("PyCall", "PyCCall") or (op and not op.is_user_annotation()):
            events.append(HostEvent(node.name, node.start_tid, node.start_time_ns, node.duration_time_ns, op))
    return events
