"""What both kinds of suite share in a worker: values for axes that are the same in every process and checkout."""

import enum
import hashlib
import importlib.util
import math
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from runner.kinds.suites.kind import SuiteBenchmark, project_of
from runner.plugin import AxisValue, BadValue, DiscoveredCase

_LONGEST = 64  # characters in a label
_LARGEST = 2**63


def require_extra(extra: str, *modules: str) -> None:
    """Refuse a kind whose libraries this Python lacks, with the cure."""
    if missing := [name.replace("_", "-") for name in modules if not importlib.util.find_spec(name)]:
        cure = f"Install kernrig's extra `{extra}`, or run: {sys.executable} -m pip install {' '.join(missing)}"
        raise BadValue(f"`kind: {extra}` needs {' and '.join(missing)}. {cure}")


def describe_error(error: BaseException) -> str:
    """Say in a line why some code could not be collected, with the place in it."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{place}"


def is_plain(value: object) -> bool:
    """Whether a value can stand on an axis as it is, so that one from a config could take its place."""
    if type(value) is tuple:
        return 0 < len(value) <= 8 and all(type(item) in (int, float) and is_plain(item) for item in value)
    if type(value) is str:
        return bool(re.fullmatch(rf"[\w.+-]([\w .+-]{{0,{_LONGEST - 2}}}[\w.+-])?", value))
    if type(value) is int:
        return abs(value) < _LARGEST
    return type(value) is bool or (type(value) is float and math.isfinite(value))


class Labels:
    """The maker of labels for one suite. A label holds no address, and no path that differs between checkouts."""

    def __init__(self, benchmark: SuiteBenchmark) -> None:
        self._top = f"{project_of(Path(benchmark.source)) or benchmark.folder}{os.sep}"

    def of_text(self, text: str) -> str:
        """Make a short label of any text."""
        text = re.sub(r" at 0x[0-9a-fA-F]+", "", text.replace(self._top, ""))
        if not text.isprintable():
            text = text.encode("unicode_escape").decode()
        if len(text) > _LONGEST:
            return f"{text[: _LONGEST - 9]}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        return text if text.strip() else repr(text)

    def of_value(self, value: Any) -> AxisValue | None:
        """Give what a value is on an axis, or None if it has no name of its own."""
        if isinstance(value, enum.Enum):
            return str(value.name)
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        elif type(value) in (list, torch.Size):
            value = tuple(value)
        if is_plain(value):
            plain: AxisValue = value
            return plain
        if value is None or type(value) is float or isinstance(value, np.dtype | torch.dtype | torch.device):
            return str(value).removeprefix("torch.")
        if isinstance(value, str | PurePath):
            text = str(value).replace(self._top, "")
            return self.of_text(text) if len(text) <= _LONGEST and text.isprintable() else None
        name = getattr(value, "__name__", None) if callable(value) or type(value) is type(sys) else None
        return name if isinstance(name, str) and name.isidentifier() else None


def told_apart(labels: Sequence[AxisValue]) -> list[AxisValue]:
    """Number the labels that repeat an earlier one."""
    seen: Counter[str] = Counter()
    distinct: list[AxisValue] = []
    for label in labels:
        seen[str(label)] += 1
        distinct.append(label if seen[str(label)] == 1 else f"{label}#{seen[str(label)]}")
    return distinct


def index_of(wanted: DiscoveredCase, cases: Sequence[DiscoveredCase]) -> int:
    """Find a case of the plan among those that this process has collected."""
    for index, case in enumerate(cases):
        if (case.test, repr(case.parameters)) == (wanted.test, repr(wanted.parameters)):
            return index
    raise BadValue(
        "a new process does not collect this case. Give the test parameters and ids that are always the same"
    )
