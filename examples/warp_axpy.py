import warp as wp


@wp.kernel
def kernel(x: wp.array(dtype=float), y: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = 2.0 * x[i] + y[i]


def axpy(x, y, out):
    wp.init()
    arrays = [wp.from_torch(tensor) for tensor in (x, y, out)]
    stream = wp.stream_from_torch(x.device) if x.is_cuda else None  # Warp's own is not the one that is timed
    return lambda: wp.launch(kernel, len(x), arrays, device=arrays[0].device, stream=stream)
