import triton
import triton.language as tl


@triton.jit
def twice(x, y, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS
    y.store([row, 0], 2 * x.load([row, 0]))


def set_boxes(arguments):
    arguments["x"].block_shape = arguments["y"].block_shape = [arguments["ROWS"], 32]


tuned = triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_boxes) for rows in (16, 32)], key=[])(twice)


def reference(x, y):
    y.copy_(2 * x)
