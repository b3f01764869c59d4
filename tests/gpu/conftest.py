from functools import cache

import pytest
import torch


@cache
def _has_gpu():
    return torch.cuda.is_available()


@pytest.fixture(autouse=True)
def needs_gpu():
    if not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
