"""The random generators that code draws from. Its own are put back, and the global ones are seeded anew."""

import random
from typing import Any

import numpy as np
import torch

from runner.worker.state import is_array, walk

_KINDS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


def is_own_generator(value: Any) -> bool:
    """Whether a value is a generator of torch, NumPy or Python that has a state and is not the global one."""
    if not issubclass(type(value), _KINDS) or isinstance(value, random.SystemRandom):
        return False
    global_ones = (getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
    return not any(value is other for other in (torch.default_generator, *torch.cuda.default_generators, *global_ones))


def branch_global_ones(number: int) -> None:
    """Send the host's global generators down another path for each number. Those that agreed before still do."""
    random.seed(random.getrandbits(32) + number)
    np.random.seed((np.random.randint(2**31) + number) % 2**32)
    torch.default_generator.manual_seed(int(torch.randint(2**31, (), device="cpu")) + number)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def mark_of_state(state: Any) -> list[Any]:
    """Give a generator's state in a form that `==` compares."""
    return [leaf.tolist() if is_array(leaf) else leaf for _, leaf in walk(state)]
