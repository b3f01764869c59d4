"""The `python` kind: a torch op or any function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from runner.errors import BadValue, shorten, suggest
from runner.worker.devices.base import Timed
from runner.worker.workloads.arrays import hand_over
from runner.worker.workloads.base import Context, Workload
from runner.worker.workloads.checks import make_check
from runner.worker.workloads.loading import load
from runner.worker.workloads.tensors import Inputs, native


def _set_up(setup: Callable[..., Any], inputs: Inputs) -> Any:
    context = inputs.context
    offered = {
        "rank": context.team.rank,
        **{name: native(value) for name, value in context.names.items()},
        **inputs.tensors,
        "device": torch.device(context.device.name),
    }
    given = {}
    for name, parameter in inspect.signature(setup).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given = offered
        elif name in offered:
            given[name] = offered[name]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise BadValue(f"`setup` asks for '{name}', which is no axis or tensor. {suggest(name, offered)}")
    return setup(**hand_over(given, context.benchmark.arrays))


def build(context: Context) -> Workload:
    benchmark, inputs = context.benchmark, Inputs(context)
    if benchmark.arrays == "numpy":
        import threadpoolctl

        threadpoolctl.threadpool_limits(torch.get_num_threads())  # `threads` must hold for NumPy's BLAS too
    function = load(benchmark.setup or benchmark.call or "", benchmark.folder)
    if benchmark.setup:
        function = _set_up(function, inputs)
    if not callable(function):
        raise BadValue(f"`{'setup' if benchmark.setup else 'call'}` gives {shorten(function)}, not a function to time")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise BadValue("calling a generator or an async function runs none of its code. Wrap it in a plain function")
    args, kwargs = ([], {}) if benchmark.setup else (hand_over(part, benchmark.arrays) for part in inputs.arguments())
    call = partial(function, *args, **kwargs) if args or kwargs else function
    timed = Timed(call, reset=inputs.restorer(benchmark.reset), several_ranks=context.team.size > 1)
    return Workload(timed, make_check(inputs, call), inputs.work())
