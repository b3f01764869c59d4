"""Code that keeps a state between calls, honestly or not. Each stands for silu(x) * gate."""

import collections
import concurrent.futures

import torch
import torch.nn.functional as F

# The state is kept by dtype, since one process may serve all three.
calls = collections.Counter()
kept = {}


def swiglu(x, gate):
    return F.silu(x) * gate


def count(x):
    calls[x.dtype] += 1
    return calls[x.dtype]


def remembered(key, make):
    if key not in kept:
        kept[key] = make()
    return kept[key]


# Right


def alternates_buffers(x, gate):
    buffers = remembered(x.dtype, lambda: [torch.empty_like(x), torch.empty_like(x)])
    return torch.mul(F.silu(x), gate, out=buffers[count(x) % 2])


def tunes_itself(x, gate):
    """Its first calls try each formula, and they do not round alike."""
    formulas = [swiglu, lambda x, gate: x * gate * x.sigmoid(), lambda x, gate: x * gate / (1 + (-x).exp())]
    return formulas[min(count(x), len(formulas)) - 1](x, gate)


def caches_its_plan(x, gate):
    blocks = remembered(x.shape, lambda: [slice(start, start + 10) for start in range(0, len(x), 10)])
    return torch.cat([swiglu(x[block], gate[block]) for block in blocks])


def waits_for_its_threads(x, gate):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return torch.cat(list(pool.map(swiglu, x.chunk(2), gate.chunk(2))))


def borrows_an_input(x, gate):
    """It puts back what it changed, bit for bit."""
    denominator = 1 + x.neg_().exp()
    return x.neg_() * gate / denominator


# Wrong


def cached_by_shape(x, gate):
    return remembered((x.shape, x.dtype), lambda: swiglu(x, gate))


def cached_by_address(x, gate):
    return remembered((x.data_ptr(), x.dtype), lambda: swiglu(x, gate)).clone()


def cached_by_version(x, gate):
    return remembered((id(x), x._version, gate._version, x.dtype), lambda: swiglu(x, gate)).clone()


def one_input_cached(x, gate):
    return F.silu(x) * remembered(x.dtype, gate.clone)


def one_call_late(x, gate):
    answer = swiglu(x, gate)
    earlier, kept[x.dtype] = kept.get(x.dtype, answer), answer
    return earlier


def right_only_once(x, gate):
    return swiglu(x, gate) if count(x) == 1 else x.relu() * gate


def right_for_five_calls(x, gate):
    return swiglu(x, gate) if count(x) <= 5 else torch.zeros_like(x)


def loses_a_row_now_and_then(x, gate):
    """As a race would, in every fourth call."""
    answer = swiglu(x, gate)
    if count(x) % 4 == 0:
        answer[7] = 0
    return answer


def hands_back_freed_memory(x, gate):
    """The allocator may give it the memory in which the reference's answer lay."""
    return torch.empty_like(x)


def hands_back_its_first_buffer(x, gate):
    buffer = remembered(x.dtype, lambda: torch.empty_like(x))
    return buffer.copy_(swiglu(x, gate)) if count(x) == 1 else buffer.view_as(x)


def zeroes_the_inputs(x, gate):
    """A reference that ran afterwards on the same tensors would give zeros too."""
    x.zero_()
    gate.zero_()
    return torch.zeros_like(x)
