"""When the check allows for TF32, in which a GPU multiplies float32 matrices with ten bits of mantissa.

The tolerance that it then gets is TF32_RTOL in tolerances.py. Where torch has TF32 on for matrix products, that goes
to a check with a reference, and to a Python function whose `expect` has a product. Where it is on only for
convolutions, the code must be right in a second call without it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from runner.config.benchmark import Benchmark, TensorBenchmark
from runner.worker.check.trials import Trials

_PRODUCT = re.compile(r"@|\.(matmul|mm|bmm|addmm|baddbmm|mv|addmv)\(")


def in_products(device: str) -> bool:
    """Whether torch has TF32 on for matrix products. Some containers turn it on through the environment."""
    if device == "cpu" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _in_convolutions(device: str) -> bool:
    """Whether torch has TF32 on for convolutions, as it has by default."""
    return device != "cpu" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def may_be_product(benchmark: Benchmark) -> bool:
    """Whether the answer may come from a matrix product at all, going by the keys of the check."""
    check = benchmark.check
    return check is not None and bool(check.reference or check.variant or _PRODUCT.search(str(check.expect)))


def _uses_torch(benchmark: TensorBenchmark) -> bool:
    """Whether torch computes either answer. Its settings mean nothing to a kernel of the user's."""
    return benchmark.has_result or bool(benchmark.check and benchmark.check.reference)


@contextmanager
def _off_in_convolutions() -> Iterator[None]:
    backends: tuple[Any, ...] = torch.backends.cudnn.conv, torch.backends.cudnn.rnn  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def is_used_by_torch(trials: Trials) -> bool:
    """Whether torch's own use of TF32 explains an error of that size. This may call the code once more."""
    context = trials.context
    if not _uses_torch(context.benchmark):
        return False
    if in_products(context.device.name):
        return True
    if not _in_convolutions(context.device.name) or context.groups.size > 1:
        return False
    # That default would loosen every check, so it counts only where the answer is right without it.
    with _off_in_convolutions():
        trials.inputs.refill()
        return not trials.check(trials.run(0)).wrong
