"""Python code for the tests that run on a GPU."""

import time

import torch


def on_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return x.neg()


def polls(x):
    """It never waits, so only a capture shows that it cannot be captured."""
    torch.cuda.current_stream().query()
    return x.neg()


def paused_once(x):
    calls = iter(range(10**9))

    def call():
        if next(calls) == 2:
            time.sleep(1.2)
        return x.neg()

    return call


def tf32_product(a, b):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return a @ b


def hidden_tf32_product(a, b):
    """As a kernel of the user's would be: torch's own setting is off."""
    product = tf32_product(a, b)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    return product


def slightly_off(x):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return 1.002 * x


def exact_convolution(x, w):
    return torch.nn.functional.conv1d(x.double(), w.double()).float()


def cupy_copy(x, dtype):
    assert x.dtype == dtype
    return x.copy()


def cupy_fork(x):
    import cupy

    side = cupy.cuda.Stream(non_blocking=True)

    def call():
        side.wait_event(cupy.cuda.get_current_stream().record())
        with side:
            negated = -x
        cupy.cuda.get_current_stream().wait_event(side.record())
        return negated

    return call
