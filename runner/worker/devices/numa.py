"""Binding a worker to its GPU's NUMA node, so that copies from the host do not cross to another socket."""

import contextlib
import ctypes
import os
import platform

from runner.rank_lists import format_ranks
from runner.results.records import Method

# get_mempolicy and set_mempolicy, which glibc does not wrap.
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_DEFAULT_POLICY, _PREFERRED_POLICY = 0, 1
_NODE_BITS = 1024


def _prefer_memory_of(node: int) -> bool | None:
    """Whether memory now comes from that node. None where it follows the cores, as in a container that sets no policy.

    A policy that the process was started with, as by numactl, stays.
    """
    if not (numbers := _SYSCALLS.get(platform.machine())):
        return None
    syscall, long = ctypes.CDLL(None).syscall, ctypes.c_long
    policy, nodes = ctypes.c_int(), ctypes.create_string_buffer(_NODE_BITS // 8)
    if syscall(long(numbers[0]), ctypes.byref(policy), nodes, long(_NODE_BITS), None, long(0)):
        return None
    if policy.value != _DEFAULT_POLICY:
        given = int.from_bytes(nodes.raw, "little")
        return given == 1 << node if given else None
    nodes.raw = (1 << node).to_bytes(len(nodes), "little")
    return None if syscall(long(numbers[1]), long(_PREFERRED_POLICY), nodes, long(_NODE_BITS)) else True


def bind_to(node: int, node_cpus: set[int]) -> Method:
    """Within the cores that the process was given. If none of those is on the node, only its memory is bound."""
    given = os.sched_getaffinity(0)
    if near := given & node_cpus:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), near)
    is_local = _prefer_memory_of(node)
    return {
        "numa_node": node,
        "cpus": format_ranks(near or given, ","),
        "numa_local": bool(near) if is_local is None else is_local,
    }
