"""Pickling those of torch's objects that pickle does not take, or takes only in part. Nothing here imports torch."""

import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from runner.errors import BadValue

_OP_FUNCTIONS = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn")
_TENSOR_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}

_DYNAMOS_GLOBAL = re.compile(r"__.*|.*_\d+_c\d+")

Reduced = tuple[Any, ...]
_defined: dict[tuple[str, str], Any] = {}


def _torch() -> Any:
    return importlib.import_module("torch")


def _is(value: object, module: str, *names: str) -> bool:
    classes = tuple(filter(None, (getattr(sys.modules.get(module), name, None) for name in names)))
    return issubclass(type(value), classes)


def may_be_dynamos(name: str) -> bool:
    """Whether a variable has a name such as torch.compile adds to the module of the function that it compiles."""
    return bool(_DYNAMOS_GLOBAL.fullmatch(name))


def is_tensor(value: object) -> bool:
    return _is(value, "torch", "Tensor")


def tensor_label(tensor: Any) -> object:
    """A summary of a tensor that is equal in two processes if the tensors are. None for one that is not plain."""
    torch = _torch()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested:
        return None
    digest = b""
    if tensor.numel() and not tensor.is_meta:
        values = tensor.detach().resolve_conj().resolve_neg().cpu().flatten().contiguous()
        digest = hashlib.sha256(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()).digest()
    form = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad
    return repr(form), digest


def tensor_extras(tensor: Any) -> dict[str, Any]:
    """What torch leaves out of a tensor's pickle: its hooks and its gradient."""
    extras: dict[str, Any] = {name: list(hooks.values()) for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}
    return extras | ({"grad": tensor.grad} if tensor.is_leaf and tensor.grad is not None else {})


def _set_tensor_extras(tensor: Any, extras: dict[str, Any]) -> None:
    tensor.grad = extras.get("grad")
    for name, register in _TENSOR_HOOKS.items():
        for hook in extras.get(name, ()):
            getattr(tensor, register)(hook)


def _typed_storage(storage: Any, dtype: Any) -> Any:
    untyped = getattr(storage, "_untyped_storage", storage)
    return _torch().storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def op_path(value: object) -> str | None:
    """The path of an op or a namespace below torch.ops, if the value is one."""
    if _is(value, "torch._ops", "OpOverload", "OpOverloadPacket"):
        return str(value)
    return vars(value)["name"] if _is(value, "torch._ops", "_OpNamespace") else None


def _op_at(path: str) -> Any:
    return reduce(getattr, path.split("."), _torch().ops)


def op_names() -> set[str]:
    """Name each registered op as namespace::name, and each kernel that Python has registered for one of aten's."""
    torch = _torch()
    overrides = {name for name in torch.library._impls if name.startswith("aten/") and not name.endswith("/Meta")}
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()} | overrides


def custom_op(name: str) -> Any:
    """The definition that torch.library.custom_op has made for an op, if it has made one."""
    return getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).get(name)


def is_custom_op(value: object) -> bool:
    return _is(value, "torch._library.custom_ops", "CustomOpDef")


def custom_op_parts(op: Any) -> dict[str, Any]:
    """All that has been registered for a custom op."""
    wrappers = {device: inspect.unwrap(wrapper) for device, wrapper in op._backend_fns.items()}
    kernels = {device: inspect.getclosurevars(wrapper).nonlocals["fn"] for device, wrapper in wrappers.items()}
    return {
        **{name: getattr(op, name) for name in _OP_FUNCTIONS},
        "name": op._qualname + op._schema,
        "kernels": kernels,
        "disabled": sorted(op._disabled_kernel),
        "autocast": dict(getattr(op, "_autocast_dtype", {})),
        "modes": list(op._torch_dispatch_fns),
    }


def _define_op(namespace: str, name: str, schema: str, tags: list[str]) -> Any:
    torch = _torch()
    if (namespace, name) not in _defined:
        tags = [getattr(torch.Tag, tag) for tag in tags]
        _defined[namespace, name] = torch.library.CustomOpDef(namespace, name, schema, None, tags)
    return _defined[namespace, name]


def forget_ops() -> None:
    """Let the next case define its ops anew. Within a case, that would free an op that is still in use."""
    _defined.clear()


def _register_parts(op: Any, parts: dict[str, Any]) -> None:
    """Register a custom op's functions. That is a second step, since they may call the op."""
    if op._init_fn:  # another function of this case has brought it
        return
    op._init_fn = parts["_init_fn"]
    for device, kernel in parts["kernels"].items():
        op.register_kernel(device, kernel)
    op._disabled_kernel.update(parts["disabled"])
    if parts["_abstract_fn"]:
        op.register_fake(parts["_abstract_fn"])
    if parts["_backward_fn"]:
        op.register_autograd(parts["_backward_fn"], setup_context=parts["_setup_context_fn"])
    if parts["_vmap_fn"]:
        op.register_vmap(parts["_vmap_fn"])
    for device, dtype in parts["autocast"].items():
        op.register_autocast(device, dtype)


def _reduce_custom_op(op: Any) -> Reduced:
    parts = custom_op_parts(op)
    if parts["modes"]:
        raise BadValue(f"the op {op._qualname} is a triton_op, or has a rule for torch_dispatch. Define it in a file")
    definition = op._namespace, op._name, op._schema, [tag.name for tag in op._tags or ()]
    return _define_op, definition, parts, None, None, _register_parts


def origins_of_op(name: str) -> list[str]:
    """The files that may have registered an op: Python's, and the libraries that torch has been told to load."""
    torch = _torch()
    if op := custom_op(name):
        return [inspect.unwrap(op._init_fn).__code__.co_filename]
    overloads = [full for full in torch._C._dispatch_get_all_op_names() if full.partition(".")[0] == name]
    files = re.findall(r"registered at (.+\.py):\d+", torch._C._dispatch_dump(overloads[0]))
    return files or sorted(torch.ops.loaded_libraries)


def load_library(path: str) -> None:
    _torch().ops.load_library(path)


def _with_hooks(optimizer: Any, protocol: int) -> Reduced:
    make, arguments, state, *_ = optimizer.__reduce_ex__(protocol)
    return make, arguments, state | {name: hooks for name, hooks in vars(optimizer).items() if name.endswith("_hooks")}


def reducer_for(value: Any) -> Callable[[int], Reduced] | None:
    """What takes the place of a value's `__reduce_ex__`, if that would fail or lose something."""
    if path := op_path(value):
        return lambda _: (_op_at, (path,))
    if is_custom_op(value):
        return lambda _: _reduce_custom_op(value)
    if _is(value, "torch.storage", "TypedStorage"):  # each tensor makes its own, so views would come apart
        return lambda _: (_typed_storage, (value._untyped_storage, value.dtype))
    if _is(value, "torch.storage", "UntypedStorage"):  # whose own pickle cannot be loaded
        return lambda _: _typed_storage(value, _torch().uint8).__reduce__()
    if is_tensor(value) and (extras := tensor_extras(value)):
        return lambda protocol: (*value.__reduce_ex__(protocol), extras, None, None, _set_tensor_extras)
    if _is(value, "torch.optim", "Optimizer"):
        return lambda protocol: _with_hooks(value, protocol)
    if _is(value, "torch.nn", "Module") and vars(value).get("_compiled_call_impl"):
        raise BadValue(f"a copy of the {type(value).__name__} would forget that its compile() was called")
    return None
