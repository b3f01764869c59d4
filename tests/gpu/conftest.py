import pytest
import torch


@pytest.fixture(autouse=True, scope="session")  # before the fixtures that tests share
def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
