"""Reading the files that `import` is given, whichever tool wrote them."""

import re
from collections.abc import Sequence
from pathlib import Path

from runner.errors import ConfigError
from runner.importers.imported import MAX_JSON_VALUES, Imported, joined, limit_results
from runner.importers.nccl_tests.convert import read_nccl_tests
from runner.importers.nvbench import read_nvbench
from runner.importers.torch_trace import is_trace
from runner.textfiles import UNDECODED, check_json, read_text, undecoded

MAX_LOG_LENGTH = 128 * 2**20
_JSON = re.compile(r'\s*\{\s*("|\}|$)')
_NVBENCH = re.compile(r'"benchmarks"\s*:\s*\[')


def read_log(
    text: str, name: str, op: str | None = None, world_size: int | None = None, alone: bool = True
) -> Imported:
    """A log that is `alone` must agree with the flags. Among several, the flags are for those that need them."""
    if is_json := bool(_JSON.match(text)):
        check_json(text, name, MAX_JSON_VALUES)
    if not (is_json and _NVBENCH.search(text)):
        return read_nccl_tests(text, name, op, world_size, alone, is_json)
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
        text = read_text(path, MAX_LOG_LENGTH, "Take out the debug lines: grep -v 'NCCL INFO'")
        parts.append(read_log(text, str(path), op, world_size, alone=len(paths) == 1))
        if UNDECODED in text and (problem := undecoded(repr(parts[-1]))):  # they may stand in what is not kept
            raise ConfigError(f"{path}: {problem}")
        limit_results(sum(len(part.results) for part in parts), str(path))
    return joined(parts)
