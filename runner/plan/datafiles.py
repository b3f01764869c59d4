"""Files of tensors (.npy, .npz, .safetensors, torch.save), as far as they can be read without torch."""

import io
import math
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

from runner.config.fields import PathTo
from runner.config.paths import path_in
from runner.dtypes import Dtype, parse_dtype
from runner.errors import BadValue, suggest
from runner.units import format_size

MAX_HEADER_BYTES = 16 * 2**20  # of all that is not a tensor's values
_MAX_ARRAY_HEADER_BYTES = 2**14  # above NumPy's own limit
_SAFETENSORS_DTYPES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0", "C64": "complex64"}

Form = tuple[tuple[int, ...], Dtype]  # the shape and dtype that a `value` or a `file` has by itself


def split_name(text: str) -> tuple[Path, str | None]:
    """Split `path:name` into the path and the name of a tensor, if one is given."""
    path = path_in(text, PathTo.DATA) or text
    return Path(path), text[len(path) + 1 :] or None


def choose_tensor(path: Path, name: str | None, names: Collection[str]) -> str:
    """Return the name of the tensor that is meant. A file of one tensor needs no name."""
    if name is None and len(names) == 1:
        return next(iter(names))
    if name is None:
        raise BadValue(f"{path.name} holds {len(names)} tensors. Name one as {path.name}:NAME. {suggest('', names)}")
    if name not in names:
        raise BadValue(f"{path.name} has no tensor '{name}'. {suggest(name, names)}")
    return name


@contextmanager
def as_bad_value(path: Path) -> Iterator[None]:
    """Turn any failure to read this file into a BadValue."""
    try:
        yield
    except (BadValue, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        reason = str(error).strip().splitlines()[0] if str(error) else repr(error)
        raise BadValue(f"cannot read {path}: {reason}") from None


def _limit_header(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_HEADER_BYTES:
        raise BadValue(f"{path} is damaged, or its header is larger than the limit of {format_size(MAX_HEADER_BYTES)}")


class _LimitedFile(io.FileIO):
    """A file that refuses huge reads, since zipfile reads the list of members at once, whatever its size."""

    def read(self, size: int | None = -1) -> bytes:
        _limit_header(Path(self.name), size or 0)
        return super().read(size)


def _members(path: Path) -> list[zipfile.ZipInfo]:
    with _LimitedFile(path) as file, zipfile.ZipFile(file) as archive:
        return archive.infolist()


@contextmanager
def open_array(path: Path, name: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """Open an array in NumPy's format, alone or in an archive, and give its size in bytes too."""
    if path.suffix.lower() == ".npy":
        if name is not None:
            raise BadValue(f"{path.name} holds one array, which has no name. Leave out :{name}")
        with path.open("rb") as file:
            yield file, path.stat().st_size
        return
    members = {member.filename.removesuffix(".npy"): member for member in _members(path)}
    member = members[choose_tensor(path, name, members)]
    with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
        yield packed, member.file_size


def _array_form(path: Path, name: str | None) -> Form:
    """Read an array's shape and dtype from its header. A small archive may unpack to more than there is memory."""
    from numpy.lib import format as npy

    with open_array(path, name) as (file, size_bytes):
        start = io.BytesIO(file.read(_MAX_ARRAY_HEADER_BYTES))
    read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(start)
    form = shape, parse_dtype(dtype.name)
    if start.tell() + math.prod(shape) * dtype.itemsize > size_bytes:
        raise BadValue(f"cannot read {path}: it is cut short")
    return form


@lru_cache(maxsize=256)
def _form_in(text: str, _ctime_ns: int) -> Form | None:
    """Do the work of `form_in`. `_ctime_ns` makes a changed file miss the cache."""
    path, name = split_name(text)
    if path.suffix.lower() in (".npy", ".npz"):
        return _array_form(path, name)
    if path.suffix.lower() != ".safetensors":
        if zipfile.is_zipfile(path):
            _limit_header(path, sum(member.file_size for member in _members(path) if "/data/" not in member.filename))
        return None
    from safetensors import safe_open

    with path.open("rb") as start:
        _limit_header(path, int.from_bytes(start.read(8), "little"))
    with safe_open(path, framework="numpy") as file:
        entry = file.get_slice(choose_tensor(path, name, file.keys()))
        if (dtype := entry.get_dtype()) == "F4":  # torch counts its values in pairs
            return None
        return tuple(entry.get_shape()), parse_dtype(_SAFETENSORS_DTYPES.get(dtype, dtype))


def form_in(text: str) -> Form | None:
    """Return the shape and dtype of a tensor in a file, or None for a file that only torch can read."""
    path, _ = split_name(text)
    with as_bad_value(path):
        return _form_in(text, path.stat().st_ctime_ns)
