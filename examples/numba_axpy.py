import numba
import torch


@numba.njit
def on_cpu(x, y, out):
    for i in range(len(x)):
        out[i] = 2 * x[i] + y[i]


def on_gpu(x, y, out):
    from numba import cuda

    @cuda.jit
    def kernel(x, y, out):
        i = cuda.grid(1)
        if i < len(x):
            out[i] = 2 * x[i] + y[i]

    arrays = [cuda.as_cuda_array(tensor) for tensor in (x, y, out)]
    stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
    launch = kernel[(len(x) + 255) // 256, 256, stream]
    return lambda: launch(*arrays)
