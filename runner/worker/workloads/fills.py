"""The values of a declared tensor: drawn, counted, or read from a file."""

from typing import Any

import torch

from runner.errors import BadValue, shorten
from runner.plan.datafiles import choose, open_array, reading, split_name
from runner.plan.tensor_info import TensorInfo
from runner.worker.workloads.bits import PACKED_FP4, poison, write

RANDOM_FILLS = ("normal", "uniform", "randint", "randperm")


def _draw(drawn: torch.Tensor, info: TensorInfo, generator: torch.Generator) -> torch.Tensor:
    if info.fill == "normal":
        mean, std = info.mean_std
        return drawn.normal_(mean, std, generator=generator)
    drawn.uniform_(generator=generator).mul_(info.high - info.low)
    return drawn.add_(info.low) if info.low else drawn


def fill(tensor: torch.Tensor, info: TensorInfo, seed: int) -> None:
    """The values do not depend on the layout."""
    shape, device = tuple(info.shape), tensor.device
    if tensor.dtype == PACKED_FP4:
        shape = (*shape[:-1], 2 * (shape[-1] if shape else 1))
    if info.fill == "output":
        poison(tensor)
    elif info.fill == "arange":
        write(tensor, torch.arange(torch.Size(shape).numel(), device=device).reshape(shape))
    elif info.fill not in RANDOM_FILLS:
        number = {"zeros": 0, "ones": 1}[info.fill] if isinstance(info.fill, str) else info.fill
        if tensor.dtype == PACKED_FP4:
            write(tensor, torch.full(shape, float(number), device=device))
        else:
            tensor.fill_(number)
    else:
        generator = torch.Generator(device).manual_seed(seed)
        if info.fill == "randint":
            write(tensor, torch.randint(int(info.low), int(info.high), shape, device=device, generator=generator))
        elif info.fill == "randperm":
            write(tensor, torch.rand(shape, dtype=torch.float64, device=device, generator=generator).argsort(-1))
        elif info.dtype.family in ("float", "complex") and info.dtype.size_bytes > 1:
            drawn = _draw(tensor.contiguous(), info, generator)
            if drawn is not tensor:
                tensor.copy_(drawn)
        else:  # torch cannot draw the short formats, so those are drawn wide and narrowed
            write(tensor, _draw(torch.empty(shape, dtype=torch.float32, device=device), info, generator))


def _named_tensors(found: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """A checkpoint may hold its state dict in another."""
    if isinstance(found, torch.Tensor):
        return {prefix[:-1]: found}
    items = found.items() if isinstance(found, dict) else enumerate(found) if isinstance(found, list | tuple) else ()
    return {name: tensor for key, item in items for name, tensor in _named_tensors(item, f"{prefix}{key}.").items()}


def read_tensor(text: str) -> torch.Tensor:
    """On the host. No code in the file is run."""
    path, name = split_name(text)
    with reading(path):
        if path.suffix.lower() in (".npy", ".npz"):
            array = open_array(path, name)
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", subok=False))
        if path.suffix.lower() == ".safetensors":
            from safetensors import safe_open

            with safe_open(path, framework="pt") as file:
                tensor: torch.Tensor = file.get_tensor(choose(path, name, file.keys()))
                return tensor
        try:
            found = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            if "weights_only" not in str(error):
                raise
            raise BadValue(f"{path} is damaged, or holds more than tensors. Save a tensor or a state dict") from None
    if not (tensors := _named_tensors(found)):
        raise BadValue(f"{path} holds {shorten(found)}, and no tensor")
    tensor = tensors[choose(path, name, tensors)].detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
