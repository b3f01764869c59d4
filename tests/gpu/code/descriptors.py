import triton
import triton.language as tl


@triton.jit
def twice(x, y, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS
    y.store([row, 0], 2 * x.load([row, 0]))


def reference(x, y):
    y.copy_(2 * x)
