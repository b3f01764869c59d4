"""The state of glibc's malloc that every worker starts from."""

import contextlib
import ctypes
from collections.abc import Iterator

_M_PERTURB = -6
_LARGEST_COUNTED_BYTES = 32 * 2**20 - 2**17  # just under DEFAULT_MMAP_THRESHOLD_MAX, with room for a header and a page


def settle_heap() -> None:
    """Raise malloc's thresholds to where they stay, by freeing a block of the largest size that they follow.

    malloc gives memory back to the system above twice the largest block freed so far. So whether each call faults its
    temporaries in again, at up to ten times the cost, would depend on the check and on earlier cases. Unlike mallopt,
    this leaves the user's own settings in force.
    """
    bytes(_LARGEST_COUNTED_BYTES)


@contextlib.contextmanager
def filling_new_memory(byte: int) -> Iterator[None]:
    """Have malloc fill the blocks that it hands out with one byte, which shows what code leaves unwritten."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, 0x100 | (byte ^ 0xFF))
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)
