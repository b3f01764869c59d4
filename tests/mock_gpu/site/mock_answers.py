"""torch's answers. Each op runs for real, with launches that do nothing, and then on the host over the same memory."""

import ctypes

import torch
from mock_modules import library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# These libraries have a static runtime of their own, so their ops run on the host alone.
BY_LIBRARY = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
SHAPED_BY_DATA = {"nonzero", "masked_select", "equal", "_unique2"}
WITHOUT_KERNELS = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense", "set_", "resize_",
    "record_stream", "is_pinned", "_pin_memory", "_unsafe_view",
}  # fmt: skip
COPIES = {"copy_", "_to_copy", "clone"}  # the runtime accounts for these


def on_host(value):
    if isinstance(value, torch.Tensor) and value.is_cuda:
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(alias, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed((value.initial_seed() + value.get_offset()) % 2**63)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def as_tf32(value):
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    return ((value.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def host_answer(op, name, args, kwargs):
    library.mock_finish_jobs()
    args, kwargs = tree_map(on_host, (args, kwargs))
    setting = torch.backends.cudnn.conv if name == "convolution" else torch.backends.cuda.matmul
    if name in BY_LIBRARY and setting.fp32_precision == "tf32":
        args = tree_map(as_tf32, args)
    return op(*args, **kwargs)


def like(value, device):
    return torch.empty(value.shape, dtype=value.dtype, device=device) if isinstance(value, torch.Tensor) else value


def is_composite(op):
    def has(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CUDA")


class Mirror(TorchDispatchMode):
    supports_higher_order_operators = True
    last_answers = {}  # behind the gate only their shapes are needed, and there is no time to compute one

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # a wrapper such as DTensor has no memory, and comes back with the tensors inside it
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # only shapes are being worked out
            return op(*args, **kwargs or {})
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given = tree_leaves((args, kwargs))
        places = (getattr(value, "device", value) for value in given)
        device = next((place for place in places if isinstance(place, torch.device) and place.type == "cuda"), None)
        only_a_view = op.is_view or torch.Tag.inplace_view in op.tags
        if device is not None and is_composite(op):  # which comes whole only where autograd's kernels are skipped
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if device is None or op.namespace != "aten" or only_a_view or name in WITHOUT_KERNELS:
            return op(*args, **kwargs)
        stream = torch.cuda.current_stream(device)
        handle = ctypes.c_void_p(stream.cuda_stream)
        if name in SHAPED_BY_DATA:
            stream.synchronize()
        held = library.mock_is_held(handle)
        # torch refuses a product of integers before it comes to cuBLAS, and that refusal is to be seen.
        if name in SHAPED_BY_DATA or (name in BY_LIBRARY and (args[0].is_floating_point() or args[0].is_complex())):
            key = (op, *((value.shape, value.dtype) for value in given if isinstance(value, torch.Tensor)))
            if not held or key not in self.last_answers:
                answer = host_answer(op, name, args, kwargs)
                self.last_answers[key] = tree_map(lambda value: like(value, "meta"), answer)
            result = (
                kwargs["out"]
                if "out" in kwargs
                else tree_map(lambda value: like(value, device), self.last_answers[key])
            )
        else:
            result = op(*args, **kwargs)
            answer = None if held else host_answer(op, name, args, kwargs)
        if not held and not op._schema.is_mutable:
            for ours, theirs in zip(tree_leaves(result), tree_leaves(answer), strict=True):
                if isinstance(ours, torch.Tensor):
                    on_host(ours).copy_(theirs)
        if name not in COPIES:
            sizes = {
                id(value): value.nbytes for value in given + tree_leaves(result) if isinstance(value, torch.Tensor)
            }
            cost_bytes = ctypes.c_double(sum(sizes.values()) + (5e6 if name in BY_LIBRARY else 0))
            torch.cuda.check_error(library.mock_account(handle, name.encode(), cost_bytes))
        return result


collectives = torch.library.Library("c10d", "IMPL")


def mirror_on_the_host(_):
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):  # or each collective would be dispatched, and so traced, twice
            for key in ("Python", "PythonTLSSnapshot"):
                collectives.impl(name.removeprefix("c10d::"), torch.library.fallthrough_kernel, key)
    torch._C._push_on_torch_dispatch_stack(Mirror())
    for backend in ("flash", "mem_efficient", "cudnn"):  # the host has none of these
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
