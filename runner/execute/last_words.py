"""What a failing worker's output says of the cause. Its last line is often only a stack frame or a summary."""

import re
from typing import NamedTuple

_LONGEST = 400
# As torch words an error that NCCL returns.
_NCCL = re.compile(r"NCCL error.*\n(nccl\w+): (.*)(?:\nLast error:\n(?!Exception raised)(.*))?")
_OF_THE_NETWORK = ("ncclRemoteError", "ncclSystemError")
_PROFILER = re.compile(r"^==ERROR==.*(?=\n)", re.MULTILINE)
_UNCAUGHT = re.compile(r"^\s*what\(\):\s*(.*)", re.MULTILINE)


class NcclError(NamedTuple):
    text: str
    is_of_the_network: bool  # the rank that polls a failed transfer gets it, and may be the healthy end


def nccl_error(output: str) -> NcclError | None:
    if not (found := _NCCL.search(output)):
        return None
    return NcclError(f"{found[1]}: {found[3] or found[2]}"[:_LONGEST], found[1] in _OF_THE_NETWORK)


def profiler_error(output: str) -> str | None:
    """The first of ncu's. Those after it only tell what followed."""
    return found[0][:_LONGEST] if (found := _PROFILER.search(output)) else None


def last_words(output: str) -> str:
    """The message of an uncaught C++ exception, or else the last line."""
    uncaught = _UNCAUGHT.search(output)
    return uncaught[1][:_LONGEST] if uncaught else output.strip().rpartition("\n")[2][-_LONGEST:]
