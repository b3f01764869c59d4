import random

import pytest


@pytest.mark.parametrize("n", [100, 1000])
def test_sorted(benchmark, n):
    numbers = random.sample(range(n), n)
    assert benchmark(sorted, numbers) == list(range(n))
