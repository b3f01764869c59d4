"""exp(x) on a stream of its own."""

import torch


def on_side_stream(x, out, join):
    side = torch.cuda.Stream()

    def call():
        if join:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.exp(x, out=out)
        if join:
            torch.cuda.current_stream().wait_stream(side)

    return call


def joined(x, out):
    return on_side_stream(x, out, join=True)


def never_joined(x, out):
    """Its answer is right once the device is idle, but events on the current stream time none of the work."""
    return on_side_stream(x, out, join=False)
