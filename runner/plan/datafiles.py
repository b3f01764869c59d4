"""What a file of tensors holds, as far as that can be read without torch."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.config.fields import PathTo
from runner.config.paths import path_in
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, suggest

_SAFETENSORS_DTYPES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0", "C64": "complex64"}


def split_name(text: str) -> tuple[Path, str | None]:
    path = path_in(text, PathTo.DATA) or text
    return Path(path), text[len(path) + 1 :] or None


def choose(path: Path, name: str | None, names: Collection[str]) -> str:
    """A file of one tensor needs no name."""
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is None:
        raise BadValue(f"{path.name} holds {len(names)} tensors. Name one as {path.name}:NAME. {suggest('', names)}")
    if name not in names:
        raise BadValue(f"{path.name} has no tensor '{name}'. {suggest(name, names)}")
    return name


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadValue, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise BadValue(
            f"cannot read {path}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}"
        ) from None


def open_array(path: Path, name: str | None) -> Any:
    """From a file of NumPy's. Nothing is unpickled."""
    import numpy as np

    found = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(found, np.ndarray):
        if name is not None:
            raise BadValue(f"{path.name} holds one array, which has no name. Leave out :{name}")
        return found
    with found:
        return found[choose(path, name, found.files)]


@lru_cache(maxsize=256)
def _form_in(text: str, _stamp: int) -> tuple[tuple[int, ...], Dtype] | None:
    path, name = split_name(text)
    if path.suffix.lower() in (".npy", ".npz"):
        array = open_array(path, name)
        return tuple(array.shape), parse_dtype(array.dtype.name)
    if path.suffix.lower() != ".safetensors":
        return None
    from safetensors import safe_open

    with safe_open(path, framework="numpy") as file:
        entry = file.get_slice(choose(path, name, file.keys()))
        if (dtype := entry.get_dtype()) == "F4":  # torch counts its values in pairs
            return None
        return tuple(entry.get_shape()), parse_dtype(_SAFETENSORS_DTYPES.get(dtype, dtype))


def form_in(text: str) -> tuple[tuple[int, ...], Dtype] | None:
    """The shape and dtype. None for a file that only torch can read."""
    path, _ = split_name(text)
    with reading(path):
        return _form_in(text, path.stat().st_ctime_ns)
