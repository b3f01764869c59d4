"""Where CPython keeps the GIL, so that a thread which sleeps on it can be told from one that rests."""

import ctypes
import functools


class _Symbol(ctypes.Structure):
    """The C library's Dl_info."""

    _fields_ = (
        ("file_name", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


@functools.lru_cache
def is_in_runtime(address: int) -> bool:
    """Whether an address lies in the interpreter's own state, as the GIL's locks do and no lock of Python code does."""
    symbol = _Symbol()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(symbol))
    return bool(symbol.name == b"_PyRuntime")
