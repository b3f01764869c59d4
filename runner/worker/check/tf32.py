"""TF32, in which a GPU multiplies float32 matrices with ten bits of mantissa."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from runner.config.benchmark import Benchmark, TensorBenchmark

RTOL = 5e-3
_PRODUCT = re.compile(r"@|\.(matmul|mm|bmm|addmm|baddbmm|mv|addmv)\(")


def in_products(device: str) -> bool:
    """Whether torch has it on for matrix products. Some containers turn it on through the environment."""
    if device == "cpu" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def in_convolutions(device: str) -> bool:
    """It is on for those by default."""
    return device != "cpu" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def may_explain(benchmark: Benchmark) -> bool:
    """Whether the answer may come from a product at all."""
    check = benchmark.check
    return check is not None and bool(check.reference or _PRODUCT.search(str(check.expect)))


def uses_torch(benchmark: TensorBenchmark) -> bool:
    """torch's settings mean nothing to a kernel of the user's."""
    return benchmark.has_result or bool(benchmark.check and benchmark.check.reference)


@contextmanager
def off_in_convolutions() -> Iterator[None]:
    settings: tuple[Any, ...] = torch.backends.cudnn.conv, torch.backends.cudnn.rnn  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in settings]
    try:
        for each in settings:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision
