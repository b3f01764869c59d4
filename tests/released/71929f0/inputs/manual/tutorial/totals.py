# totals.py
import torch


def running(x, window):
    totals = torch.nn.functional.pad(x.cumsum(0), (1, 0))
    return totals[window:] - totals[:-window]
