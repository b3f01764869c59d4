"""Reading the files that `import` is given, whichever tool wrote them."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from runner.config.reader import read_start
from runner.errors import ConfigError
from runner.importers.imported import Imported, joined
from runner.importers.nccl_tests.reading import read_nccl_tests
from runner.importers.nvbench import read_nvbench
from runner.importers.torch_trace import is_trace
from runner.units import format_size

MAX_LOG_BYTES = 256 * 2**20
_NVBENCH = re.compile(r'\s*\{.*"benchmarks"\s*:\s*\[', re.DOTALL)


def read_log(
    data: bytes, name: str, op: str | None = None, world_size: int | None = None, alone: bool = True
) -> Imported:
    """A log that is `alone` must agree with the flags. Among several, the flags are for those that need them."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if not _NVBENCH.match(text):
        return read_nccl_tests(text, name, op, world_size, alone)
    unused = [f"{name} is NVBench's, so --op and --world-size do not apply to it"] if op or world_size else []
    if unused and alone:
        raise ConfigError(unused[0])
    imported = read_nvbench(text, name)
    return imported._replace(notices=[*unused, *imported.notices])


def read_files(paths: Sequence[Path], op: str | None = None, world_size: int | None = None) -> Imported:
    if not paths:
        raise ConfigError("there is no file to import")
    if len({path.absolute() for path in paths}) < len(paths):
        raise ConfigError("a file is named twice, so its figures would count as two rounds")
    parts = []
    for path in paths:
        if is_trace(path):
            raise ConfigError(f"{path} is a trace, which gives a config and no run. Import it alone")
        data = read_start(path, MAX_LOG_BYTES + 1)
        if len(data) > MAX_LOG_BYTES:
            cure = "Take out the debug lines: grep -v 'NCCL INFO'"
            raise ConfigError(f"{path} is over {format_size(MAX_LOG_BYTES)}. {cure}")
        parts.append(read_log(data, str(path), op, world_size, alone=len(paths) == 1))
    return joined(parts)
