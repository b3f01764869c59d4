"""Bytecode that is cached by content, so that the user's files never run stale, and a context round each import.

This is the one place where kernrig changes Python's own loader.
"""

import contextlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_CHECKED_HASH = (0b11).to_bytes(4, "little")  # the flags of a .pyc that stands only while the source's hash does

_plain_get_code = SourceFileLoader.get_code


def _code_of(loader: SourceFileLoader, source: bytes) -> CodeType:
    """Compile a source, or take its code from a .pyc that has the source's hash.

    Python's usual cache goes by the size and the second of a change, and so misses a quick edit.
    """
    header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source)
    cache = importlib.util.cache_from_source(loader.path)
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        if (cached := Path(cache).read_bytes()).startswith(header):
            code = marshal.loads(cached[len(header) :])
            if isinstance(code, CodeType) and code.co_filename == loader.path:  # or the folder was copied
                return code
    code = loader.source_to_code(source, loader.path)
    if not sys.dont_write_bytecode:
        loader.set_data(cache, header + marshal.dumps(code))
    return code


def load_by_content(applies_to: Callable[[str], bool], on_load: Callable[[str, bytes, CodeType], None]) -> None:
    """From now on load the files that `applies_to` picks by their content, and report each to `on_load`.

    The loader's class is patched, since code may load a file by its path and so pass by every finder.
    """

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not applies_to(path := os.path.abspath(loader.path)):
            return _plain_get_code(loader, fullname)
        source = loader.get_data(loader.path)
        code = _code_of(loader, source)
        on_load(path, source, code)
        return code

    loader_class: Any = SourceFileLoader
    loader_class.get_code = get_code


def run_modules_within(manager: Callable[[str], contextlib.AbstractContextManager[None]]) -> None:
    """From now on run each imported file within the context that `manager` gives for its path."""
    plain_exec_module = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        with manager(loader.path):
            plain_exec_module(loader, module)

    loader_class: Any = SourceFileLoader
    loader_class.exec_module = exec_module
