"""Ops of a transformer layer that torch has no single function for, each beside a plainer form to check it by."""

import torch
import torch.nn.functional as F


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def cross_entropy_by_definition(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (wide.logsumexp(1) - wide.gather(1, labels[:, None])[:, 0]).mean().to(logits.dtype)


def rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Each value of a head's first half turns together with the one at its place in the second."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotary_by_complex_numbers(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    turned = torch.complex(*x.to(wide).chunk(2, dim=-1)) * torch.complex(cos.to(wide), sin.to(wide))
    return torch.cat([turned.real, turned.imag], dim=-1).to(x.dtype)
