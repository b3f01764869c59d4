"""Apart from subjects.py, since the decorator imports Dynamo, which costs every worker more than a second."""

import torch


@torch.compiler.disable
def _kept_eager(x):
    return 2 * x


def not_compiled(x):
    return _kept_eager(x)
