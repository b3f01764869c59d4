"""What kernrig reads of CPython's own memory: where it keeps the GIL, and whether a dict has been written to."""

import ctypes
import functools
import gc
import sys
from typing import Any

import numpy as np

_WORD = 8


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


def members_of_class(owner: type) -> dict[str, Any]:
    """The dict of a class itself, and not the view of it that `vars` gives."""
    members: dict[str, Any] = gc.get_referents(type.__dict__["__dict__"].__get__(owner))[0]
    return members


class DictVersions:
    """Tells which of many dicts have been written to, by the number that CPython keeps in each (PEP 509).

    Reading their items would write to each one's count of references, so a forked worker would copy all their pages.
    Since 3.14 there is no such number, and all count as changed.
    """

    def __init__(self) -> None:
        self._places = np.empty(0, np.intp)
        self._versions = np.empty(0, np.uint64)

    @staticmethod
    def _read(places: Any) -> Any:
        """Pick some words from a view of all memory, which begins at the second since none can begin at null."""
        return np.frombuffer(memoryview((ctypes.c_char * 2**57).from_address(_WORD)), np.uint64)[places]

    def add(self, dicts: list[dict[str, Any]]) -> None:
        """Watch more dicts, which the caller keeps alive. The number follows the object's head and its length."""
        places = (np.array(list(map(id, dicts)), np.intp) + object.__basicsize__) // _WORD
        self._places = np.append(self._places, places)
        self._versions = np.append(self._versions, self._read(places))

    def changed(self) -> list[int]:
        """The numbers of the dicts that have changed since the last look."""
        before, self._versions = self._versions, self._read(self._places)
        numbers: list[int] = ((before != self._versions) | (sys.version_info >= (3, 14))).nonzero()[0].tolist()
        return numbers
