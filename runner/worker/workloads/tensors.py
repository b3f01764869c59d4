"""A case's tensors: seeded, and able to go back to how they began."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from runner.dtypes import Dtype
from runner.expressions import Scope
from runner.plan.shapes import TensorInfo, describe_tensors, evaluate_work
from runner.results.records import Metrics
from runner.worker.workloads.base import Context


def native(value: Any) -> Any:
    """A value as torch takes it."""
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(native(item) for item in value)
    return getattr(torch, str(value)) if isinstance(value, Dtype) else value


def poison(tensor: torch.Tensor) -> None:
    """Fill with what no correct kernel leaves behind, so that a missed element is seen."""
    if tensor.dtype == torch.bool:
        tensor.fill_(True)
    else:
        tensor.detach().view(-1).view(torch.uint8).fill_(
            0xFF if tensor.is_floating_point() or tensor.is_complex() else 0x5A
        )


def _make(info: TensorInfo, seed: int, device: str) -> torch.Tensor:
    dtype = native(info.dtype)
    options: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}
    # torch cannot draw float8, so those are drawn wide and narrowed.
    drawn = dtype if info.dtype.family in ("float", "complex") and info.dtype.size_bytes > 1 else torch.float32
    match info.fill:
        case "normal":
            tensor = torch.randn(info.shape, dtype=drawn, **options)
        case "uniform":
            tensor = torch.rand(info.shape, dtype=drawn, **options)
        case "randint":
            tensor = torch.randint(0, info.high, info.shape, **options)
        case "arange":
            tensor = torch.arange(info.numel(), device=device).reshape(info.shape)
        case "output":
            tensor = torch.empty(info.shape, dtype=dtype, device=device)
            poison(tensor)
        case fill:
            number = {"zeros": 0, "ones": 1}[fill] if isinstance(fill, str) else fill
            tensor = torch.full(info.shape, number, dtype=dtype, device=device)
    return tensor.to(dtype).requires_grad_(info.requires_grad)


class Inputs:
    """The tensors of a case, and the scope in which its arguments are evaluated."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.infos = describe_tensors(context.benchmark, context.names)
        self.tensors = {name: self.fresh(name) for name in self.infos}
        self.scope = self.scope_over(self.tensors)

    def fresh(self, name: str) -> torch.Tensor:
        """The tensor as it was before any call. Its seed depends on nothing that differs between variants."""
        identity = f"{self.context.seed}/{self.context.team.rank}/{name}".encode()
        seed = int.from_bytes(hashlib.sha256(identity).digest()[:7])
        return _make(self.infos[name], seed, self.context.device.name)

    def scope_over(self, tensors: dict[str, torch.Tensor]) -> Scope:
        return Scope({**self.context.names, **tensors}, native)

    def arguments(self, scope: Scope | None = None) -> tuple[list[Any], dict[str, Any]]:
        scope, benchmark = scope or self.scope, self.context.benchmark
        keywords = scope.evaluate(benchmark.kwargs)
        return native(scope.evaluate(benchmark.args)), {name: native(value) for name, value in keywords.items()}

    def restorer(self, names: Iterable[str]) -> Callable[[], None] | None:
        """A function that puts these tensors back as they are now; None if there are none."""
        saved = [(self.tensors[name], self.tensors[name].detach().clone()) for name in names]

        def restore() -> None:
            for tensor, original in saved:
                tensor.data.copy_(original)  # .data: autograd must not take this for a change
                tensor.grad = None

        return restore if saved else None

    def work(self) -> Metrics:
        return evaluate_work(self.context.benchmark, self.scope)
