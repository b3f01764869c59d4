"""The bytes of C++ values. CuPy would send a Python number as 64 bits, whatever the parameter is."""

from collections.abc import Mapping

import numpy as np
import torch

from runner.errors import BadValue
from runner.kinds.cuda.arguments import Handle, Part
from runner.protocol import CType


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _bytes_of(part: Part, device: str, handles: Mapping[str, int], on_host: bool) -> bytes:
    value, dtype = part.value, str(part.ctype.dtype)
    if part.ctype.element is not None:
        return _raw(value)
    if isinstance(value, Handle):
        return np.uint64(handles[value.name]).tobytes()
    if part.ctype.pointer:
        if value is not None and value.device != torch.device(device) and not (on_host or value.is_pinned()):
            raise BadValue(f"a tensor in `args` or `globals` is on {value.device}, where {device} cannot reach it")
        return np.uint64(0 if value is None else value.data_ptr()).tobytes()
    if dtype.startswith(("bfloat", "float8")):  # NumPy lacks these
        return _raw(torch.tensor([value], dtype=torch.float64, device="cpu").to(getattr(torch, dtype)))
    return bytes(np.dtype(dtype).type(value).tobytes())


def pack(ctype: CType, parts: list[Part], device: str, handles: Mapping[str, int], on_host: bool = False) -> np.ndarray:
    """An array of one element, which CuPy passes by value. Only addresses go in, so keep `parts` alive.

    `on_host` says that the value is for a host function, which can reach the host's memory too.
    """
    packed = bytearray(ctype.size_bytes)
    for part in parts:
        raw = _bytes_of(part, device, handles, on_host)
        packed[part.offset : part.offset + len(raw)] = raw
    return np.frombuffer(packed, dtype=f"V{ctype.size_bytes}").copy()
