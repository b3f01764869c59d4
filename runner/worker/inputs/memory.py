"""How much memory is left for a check. On the host, running out ends the process, so it is asked beforehand."""

import psutil
import torch

from runner.worker.probe import memory_left_in_cgroups

SMALL_BYTES = 2**26  # not worth asking whether there is room


class NoRoom(Exception):
    """A step of the check needs more memory than there is. The text says which."""


def free_bytes(device: str | torch.device, sharing: int = 1) -> int:
    """Return the memory that this rank may still take on a device.

    `sharing` is the number of ranks that may want the host's memory at the same time.
    """
    if torch.device(device).type == "cpu":
        return int(min([psutil.virtual_memory().available, *memory_left_in_cgroups()])) // sharing
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def has_room(place: str, needed_bytes: int, sharing: int) -> bool:
    """Whether so many bytes fit on a device, with a margin."""
    return needed_bytes < SMALL_BYTES or needed_bytes + SMALL_BYTES < free_bytes(place, sharing)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, is a failure to allocate."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            return True
        error = error.__cause__
    return False
