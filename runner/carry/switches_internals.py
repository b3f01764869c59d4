"""torch's global switches by name, so that they can be read in one process and set in another.

Nothing here imports torch, and each function does without what a version of it lacks.
"""

import contextlib
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

from runner.carry.patches import name_of
from runner.errors import BadValue

THREADS = "num_threads"
GRADIENT_MODES = ("inference_mode", "grad_enabled", "fwd_grad_enabled", "multithreading_enabled")
_DEVICES = ("cpu", "cuda")
_NOT_SWITCHES = ("thread_name", "tracing_state", "graph_exec_group", "torch_function_state")
_GETTER = re.compile(r"_(?:get|is)_(\w+)")
_SDP = re.compile(r"(\w+)_sdp_enabled")
_CONFIG = ":"  # between the name of a config module and its key
_FIRST_HOOK = 2**40  # a worker's first id, since a hook would replace the caller's that has the same
_ALWAYS_TOLD = ("fx_graph_cache", "enable_autograd_cache")  # on by default, but not in a worker


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _spread(setter: Callable[..., object], value: Any) -> None:
    """Call a setter whose getter may give several values."""
    setter(*value) if isinstance(value, tuple) else setter(value)


def _paired(core: Any) -> Iterator[tuple[str, _Switch]]:
    """Yield each getter of torch's core that has a setter."""
    for getter in filter(None, map(_GETTER.fullmatch, dir(core))):
        name = getter[1]
        setter = f"_set_sdp_use_{kernel[1]}" if (kernel := _SDP.fullmatch(name)) else f"_set_{name}"
        if hasattr(core, setter) and name not in _NOT_SWITCHES:
            yield name, _Switch(getattr(core, getter[0]), partial(_spread, getattr(core, setter)))


def _variable(module: Any, name: str) -> _Switch:
    def read() -> Any:
        value = getattr(module, name)
        return value.copy() if isinstance(value, dict) else value

    return _Switch(read, partial(setattr, module, name))


@cache
def _switches() -> dict[str, _Switch]:
    """All switches, in the order in which to set them: a coarse one of TF32 overwrites the finer ones."""
    torch: Any = sys.modules["torch"]
    core, paired = torch._C, dict(_paired(torch._C))
    switches = {"float32_matmul_precision": paired["float32_matmul_precision"], **paired}
    if hasattr(core, "_get_fp32_precision_getter"):
        for backend in ("generic", "cuda", "mkldnn"):
            for op in ("all", "matmul", "conv", "rnn"):
                read, write = core._get_fp32_precision_getter, core._set_fp32_precision_setter
                switches[f"{backend}.{op}.fp32_precision"] = _Switch(
                    partial(read, backend, op), partial(write, backend, op)
                )
    for device in _DEVICES:
        read, write = torch.get_autocast_dtype, torch.set_autocast_dtype
        switches[f"autocast_{device}_dtype"] = _Switch(partial(read, device), partial(write, device))
        read, write = torch.is_autocast_enabled, torch.set_autocast_enabled
        switches[f"autocast_{device}"] = _Switch(partial(read, device), partial(write, device))
    switches |= {
        "deterministic_algorithms": _Switch(
            lambda: (core._get_deterministic_algorithms(), core._get_deterministic_algorithms_warn_only()),
            lambda value: core._set_deterministic_algorithms(value[0], warn_only=value[1]),
        ),
        "anomaly_detection": _Switch(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            partial(_spread, torch.set_anomaly_enabled),
        ),
        "default_dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype),
        "default_device": _Switch(_default_device, torch.set_default_device),
        "flush_denormal": _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        THREADS: _Switch(torch.get_num_threads, torch.set_num_threads),
        "num_interop_threads": _Switch(torch.get_num_interop_threads, torch.set_num_interop_threads),
        "grad_enabled": _Switch(torch.is_grad_enabled, torch.set_grad_enabled),
        "mha.fastpath": _variable(torch.backends.mha, "_is_fastpath_enabled"),
        "opt_einsum.enabled": _variable(torch.backends.opt_einsum, "enabled"),
        "opt_einsum.strategy": _variable(torch.backends.opt_einsum, "strategy"),
    }
    if hasattr(core, "_cuda_get_cudnn_benchmark_limit"):
        read, write = core._cuda_get_cudnn_benchmark_limit, core._cuda_set_cudnn_benchmark_limit
        switches["cudnn_benchmark_limit"] = _Switch(read, write)
    for module in (torch.nn.modules.module, sys.modules["torch.optim.optimizer"]):  # the hooks of every instance
        switches |= {name: _variable(module, name) for name in vars(module) if name.startswith("_global_")}
    return switches


def _function_modes() -> list[Any]:
    return list(sys.modules["torch.overrides"]._get_current_function_mode_stack())


def _is_default_device(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"


def _default_device() -> Any:
    """The default device, if one is set. torch's own getter would start CUDA."""
    return next((mode.device for mode in reversed(_function_modes()) if _is_default_device(mode)), None)


def active_modes() -> list[str]:
    """Name the modes and hooks that intercept ops in this thread. They hold state that cannot be made anew."""
    core: Any = sys.modules["torch"]._C
    modes = [*_function_modes(), *map(core._get_dispatch_stack_at, range(core._len_torch_dispatch_stack()))]
    names = [type(mode).__name__ for mode in modes if not _is_default_device(mode)]
    with contextlib.suppress(AttributeError, TypeError):
        if core._autograd._top_saved_tensors_default_hooks(True):
            names.append("saved_tensors_hooks")
    return names


@functools.lru_cache(maxsize=1)
def _config_modules(base: type, _count: int) -> list[tuple[str, Any]]:
    """Find the config modules. Each has a class of its own, so `_count` of those says when to look again."""
    return [(name, module) for name, module in list(sys.modules.items()) if issubclass(type(module), base)]


def _configured() -> dict[str, Any]:
    """What code has assigned in the config modules, such as dynamo's and Inductor's, and that is not the default."""
    base: Any = getattr(sys.modules.get("torch.utils._config_module"), "ConfigModule", None)
    unset = getattr(sys.modules.get("torch.utils._config_module"), "_UNSET_SENTINEL", None)
    values = {}
    for name, module in _config_modules(base, len(base.__subclasses__())) if base else ():
        for key, entry in vars(module)["_config"].items():
            value = getattr(entry, "user_override", unset)
            value = value.get() if isinstance(value, ContextVar) else value
            if value is unset:
                continue
            default = entry.default if entry.env_value_default is unset else entry.env_value_default
            if value != default or key in _ALWAYS_TOLD:
                values[f"{name}{_CONFIG}{key}"] = value
    return values


def _read(switch: _Switch) -> tuple[Any] | None:
    try:
        return (switch.read(),)
    except (AttributeError, RuntimeError, TypeError):  # it needs arguments, or old and new switches of TF32 are mixed
        return None


def read_switches() -> dict[str, Any]:
    """The value of each switch that can be read."""
    values = {name: value[0] for name, switch in _switches().items() if (value := _read(switch))}
    return values | {"inference_mode": sys.modules["torch"].is_inference_mode_enabled()}


def read_all() -> dict[str, Any]:
    """The switches, and the settings in the config modules."""
    return read_switches() | _configured()


def describe_switch(value: Any) -> str:
    """A switch's value as a text that is equal in two processes if the values are."""
    if isinstance(value, dict):
        return repr([describe_switch(item) for item in value.values()])
    return name_of(value) or repr(value)


def describe_switches() -> dict[str, str]:
    return {name: describe_switch(value) for name, value in read_all().items()}


def default_of(name: str) -> Any:
    """The value that a config module's key has unless code assigns it."""
    module, _, key = name.partition(_CONFIG)
    entry = vars(sys.modules[module])["_config"][key]
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    return entry.default if entry.env_value_default is unset else entry.env_value_default


def is_config(name: str) -> bool:
    return _CONFIG in name


def write_switches(values: Mapping[str, Any]) -> None:
    """Give these switches their values, and leave the others as they are. Raises BadValue if one does not take it."""
    wanted = read_switches() | dict(values)
    with warnings.catch_warnings(action="ignore"):  # of deprecations, which whoever chose the value has seen
        for name, switch in _switches().items():
            may_be_overwritten = name in wanted and name.endswith("fp32_precision")
            if (name in values or may_be_overwritten) and _read(switch) != (wanted[name],):
                switch.write(wanted[name])
        for name in filter(is_config, values):
            module, _, key = name.partition(_CONFIG)
            setattr(importlib.import_module(module), key, values[name])
    for name, value in read_switches().items():
        if name in values and name != "inference_mode" and value != values[name]:
            raise BadValue(f"torch's {name} is {values[name]} in the caller, but stays {value} in a worker")


@contextlib.contextmanager
def switched(values: Mapping[str, Any]) -> Iterator[None]:
    """Set switches for good, but for inference mode, which lasts as long as the block."""
    torch: Any = sys.modules["torch"]
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, _FIRST_HOOK)
    with torch.inference_mode() if values.get("inference_mode") else contextlib.nullcontext():
        write_switches(values)
        if any(values.get(f"autocast_{device}") for device in _DEVICES):
            torch.set_autocast_cache_enabled(False)  # or every call would get the casts of the first one's weights
        yield
