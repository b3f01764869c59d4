"""The bytes of C++ values. CuPy would send a Python number as 64 bits, whatever the parameter is."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runner.errors import BadValue, Unfit
from runner.kinds.cuda.arguments import GpuArray, Handle, Part
from runner.tensor_maps import L2_PROMOTIONS, MAP_BYTES, PADDINGS, SWIZZLES, TensorMap

_ALIGNMENT_BYTES = 128  # a CUtensorMap's, and the largest that a parameter is likely to have
# The engine only copies, so any other type goes as whole numbers of its width.
_MAP_DTYPES = {
    torch.int32: "INT32", torch.int64: "INT64", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32", torch.float64: "FLOAT64",
}  # fmt: skip


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _encode(made: TensorMap, address: int) -> bytes:
    """The driver counts dimensions from the innermost, and takes the strides of the others in bytes."""
    from cuda.bindings import driver

    tensor = made.tensor
    dtype = _MAP_DTYPES.get(tensor.dtype, f"UINT{8 * tensor.itemsize}")
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"],
        tensor.dim(),
        address,
        [driver.cuuint64_t(size) for size in reversed(tensor.shape)],
        # The driver wants a list even where it reads nothing from it.
        [driver.cuuint64_t(stride * tensor.itemsize) for stride in (*reversed(tensor.stride()[:-1]), 0)],
        [driver.cuuint32_t(size) for size in reversed(made.box)],
        [driver.cuuint32_t(1) for _ in made.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(SWIZZLES.index(made.swizzle)),
        driver.CUtensorMapL2promotion(L2_PROMOTIONS.index(made.l2_promotion)),
        driver.CUtensorMapFloatOOBfill(PADDINGS.index(made.padding)),
    )
    if status:
        raise Unfit(
            f"the driver refuses the tensor map of {list(tensor.shape)} with the box {list(made.box)}: {status.name}"
        )
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


class Packer:
    """Turns parts into bytes. It owns the memory of their tables, so it must outlive the calls."""

    def __init__(self, device: Any, handles: Mapping[str, int], on_host: bool = False) -> None:
        """`on_host` says that the values are for a host function, which can reach the host's memory too."""
        self._device, self._handles, self._on_host = device, handles, on_host
        self._tables: list[Any] = []

    def _address(self, tensor: torch.Tensor, is_read_by_gpu: bool) -> int:
        if is_read_by_gpu and tensor.device != torch.device(self._device.name) and not tensor.is_pinned():
            raise BadValue(
                f"a tensor in `args` or `globals` is on {tensor.device}, where {self._device.name} cannot reach it"
            )
        return tensor.data_ptr()

    def _place(self, table: GpuArray) -> int:
        """A host function may read a table itself or hand it to a kernel, and managed memory serves both."""
        import cupy

        memory = (cupy.cuda.ManagedMemory if self._on_host else cupy.cuda.Memory)(table.size_bytes)
        self._tables.append(memory)
        self._device.write(memory.ptr, self.pack(table.size_bytes, table.parts))
        return int(memory.ptr)

    def _pointer(self, value: Any) -> int:
        if isinstance(value, Handle):
            return self._handles[value.name]
        if isinstance(value, GpuArray):
            return self._place(value)
        return 0 if value is None else self._address(value, not self._on_host)

    def _bytes_of(self, part: Part) -> bytes:
        value, dtype = part.value, str(part.ctype.dtype)
        if isinstance(value, TensorMap):
            return _encode(value, self._address(value.tensor, is_read_by_gpu=True))
        if part.ctype.element is not None:
            return _raw(value)
        if part.ctype.pointer:
            return np.uint64(self._pointer(value)).tobytes()
        if dtype.startswith(("bfloat", "float8")):  # NumPy lacks these
            return _raw(torch.tensor([value], dtype=torch.float64, device="cpu").to(getattr(torch, dtype)))
        return bytes(np.dtype(dtype).type(value).tobytes())

    def pack(self, size_bytes: int, parts: list[Part]) -> np.ndarray:
        """An array of one element, which CuPy passes by value. Only addresses go in, so keep `parts` alive."""
        room = np.zeros(size_bytes + _ALIGNMENT_BYTES, np.uint8)
        packed = room[-room.ctypes.data % _ALIGNMENT_BYTES :][:size_bytes]
        for part in parts:
            raw = self._bytes_of(part)
            packed[part.offset : part.offset + len(raw)] = np.frombuffer(raw, np.uint8)
        return packed.view(f"V{size_bytes}")
