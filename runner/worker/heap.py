"""The state of glibc's malloc that every worker starts from."""

_LARGEST_COUNTED_BYTES = 32 * 2**20 - 2**17  # just under DEFAULT_MMAP_THRESHOLD_MAX, with room for a header and a page


def settle_heap() -> None:
    """Raise malloc's thresholds to where they stay, by freeing a block of the largest size that they follow.

    malloc gives memory back to the system above twice the largest block freed so far. So whether each call faults its
    temporaries in again, at up to ten times the cost, would depend on the check and on earlier cases. Unlike mallopt,
    this leaves the user's own settings in force.
    """
    bytes(_LARGEST_COUNTED_BYTES)
