"""The worker's audit hook, which can be paused, though Python lets no hook be removed."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_IDLE = staticmethod(slice)  # it takes any two arguments, and runs no Python code
_Hook: Any = type("_Hook", (), {"__call__": _IDLE})


def listen(listener: Callable[[str, tuple[Any, ...]], None]) -> None:
    """Give each audit event to `listener`, in the place of any earlier one."""
    if _Hook.__call__ is slice:
        sys.addaudithook(_Hook())
    _Hook.__call__ = staticmethod(listener)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Let audit events pass without any Python code, which could let go of the GIL in the middle of their sender."""
    listener, _Hook.__call__ = vars(_Hook)["__call__"], _IDLE
    try:
        yield
    finally:
        _Hook.__call__ = listener
