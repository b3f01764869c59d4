"""A capture from its request to its files: which ops the config has, its text, and the folder beside it."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.fields import PathTo
from runner.config.paths import path_in
from runner.config.request import Request
from runner.config.scalars import YES_OR_NO
from runner.config.stored import literally
from runner.config.sweep import Jobs
from runner.draft.capture.part import ORIGINAL, Part, group_calls
from runner.draft.capture.whole import relative, root_keys, whole_keys
from runner.draft.draft import in_one_line, with_comment
from runner.draft.files import new_files, require_new
from runner.errors import ConfigError
from runner.redaction import redact_text
from runner.results.captured import Capture, CapturedCall
from runner.runs.capture import CapturedCase, CaseFailed, capture_case
from runner.runs.finished import Listener
from runner.runs.preflight import check_jobs
from runner.textfiles import printable
from runner.units import abridged, counted

_MOST_ROWS = 40  # of a benchmark, beyond which they have a file of their own
_MOST_NAMED = 5  # functions or kernels outside the ops
_TENSORS = "tensors.npz"
_INIT = '''"""The arguments that the captured modules were built with."""

import pickle
from pathlib import Path


def arguments(built_from):
    return pickle.loads((Path(__file__).parent / built_from).read_bytes())
'''


class Op(NamedTuple):
    """An op or a class with all its calls, or those of them that cannot be written for one reason."""

    name: str
    calls: int
    rows: int
    time_us: float
    share: float  # of the whole call
    benches: list[str]  # none if it is left out
    why_not: str | None


@dataclass(frozen=True)
class Captured:
    """What `capture` has seen and written."""

    path: Path
    folder: Path | None  # with the saved values, if the config needs any
    case: str
    time_us: float  # of the whole call
    ops: list[Op]  # by their times
    outside: list[tuple[str, float]]  # the largest functions or kernels that are in no op, with their shares
    notices: list[str]

    def remarks(self) -> list[str]:
        """Say what the config lacks."""
        lines = []
        if rest := [op for op in self.ops if not op.benches and not op.why_not]:
            names = abridged([op.name for op in rest], 8)
            lines.append(f"Left out, {sum(op.share for op in rest):.1%} in {counted(len(rest), 'op')}: {names}")
        lines += [f"Not captured, {op.share:.1%}: {op.name}, since {op.why_not}" for op in self.ops if op.why_not]
        outside = max(0.0, 1 - sum(op.share for op in self.ops))
        lines.append(f"Not captured, {outside:.1%}: Python, and code that is no op of torch's")
        lines += [f"  {share:.1%} in {name}" for name, share in self.outside[:_MOST_NAMED]]
        return lines + [f"Note: {text}" for text in self.notices]


def _line(key: str, value: Any, depth: int, comment: str = "") -> str:
    # A bare `no` on an axis is refused, and JSON is YAML with every text in quotes.
    is_ambiguous = any(f'"{word}"' in json.dumps(value).lower() for word in YES_OR_NO)
    text = json.dumps(literally(value)) if is_ambiguous else in_one_line(value)
    return with_comment(f"{'  ' * depth}{key} {text}", comment)


def _block(keys: dict[str, Any], depth: int) -> Iterator[str]:
    for key, value in keys.items():
        if key == "tensors":
            yield f"{'  ' * depth}tensors:"
            yield from (_line(f"{in_one_line(name)}:", tensor, depth + 1) for name, tensor in value.items())
        else:
            yield _line(f"{key}:", value, depth)


class _Writer:
    """The text of one config, and the files that it needs."""

    def __init__(self, captured: CapturedCase, path: Path, folder: Path) -> None:
        self._captured, self._home = captured, path.parent.resolve()
        self._folder = relative(self._home / folder.name, self._home)
        capture = captured.capture
        parts_us = sum(call.time_us for call in capture.calls) + sum(time_us for _, time_us in capture.outside)
        self.whole_us = max(capture.time_us, parts_us)
        self.files: dict[str, bytes] = {}
        self._arrays: dict[str, bytes] = {}
        self._names = {captured.case.bench}
        self._parts: list[str] = []
        self._root, self.secrets = root_keys(captured.job, captured.case, self._home)

    def _place(self, reference: str) -> str:
        path = path_in(reference, PathTo.FUNCTION)
        return relative(path, self._home) + reference.removeprefix(path) if path else reference

    def _file_of(self, member: str) -> str:
        """Keep a member of the worker's archive, and spell it as the config does."""
        if member == "init.py":
            self.files[member] = _INIT.encode()
            return f"{self._folder}/{member}:arguments"
        if member.endswith(".pickle"):
            self.files[member] = self._captured.files[member]
            return member
        self._arrays[member] = self._captured.files[member]
        return f"{self._folder}/{_TENSORS}:{member.removesuffix('.npy')}"

    def _name(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).lstrip("_")
        names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, len(self._names) + 2))
        self._names.add(name := next(name for name in names if name not in self._names))
        return name

    def _remark_on(self, call: CapturedCall) -> str:
        weights = [f"{name} {list(shape)}" for name, shape in call.module.weights] if call.module else []
        return f"{call.time_us / self.whole_us:.1%}" + (f", with {abridged(weights, 4)}" if weights else "")

    def add(self, calls: Sequence[CapturedCall]) -> str:
        """Add the benchmark of some calls, and give its name."""
        first, name, part = calls[0], self._name(calls[0].name), Part(calls, self._place, self._file_of)
        keys = {"kind": part.keys.pop("kind"), "part_of": self._captured.case.bench, **part.keys}
        folder = (first.module and first.module.folder) or self._captured.case.benchmark.folder
        is_installed = first.reference.startswith("torch.") or (first.module and ".py:" not in first.reference)
        if folder and (not is_installed or (first.module and first.module.folder)):
            keys["folder"] = relative(folder, self._home)
        lines = ["", with_comment(f"  {in_one_line(name)}:", first.signature)]
        check = {"check": keys.pop("check")}
        lines += _block(keys, 2)
        if len(calls) > _MOST_ROWS:
            self.files[f"{name}.jsonl"] = "".join(json.dumps(row) + "\n" for row in part.rows).encode()
            lines.append(_line("points:", f"{self._folder}/{name}.jsonl", 2))
        else:
            lines.append("    points:")
            lines += [_line("-", row, 3, self._remark_on(call)) for row, call in zip(part.rows, calls, strict=True)]
        key = "module" if first.module else "call"
        example = f'      # mine: {{{key}: "mine.py:{name}"}}'
        self._parts += [*lines, *_block(check, 2), "    variants:", f"      {ORIGINAL}: {{}}", example]
        return name

    def text(self, remarks: Sequence[str]) -> str:
        case = self._captured.case
        heading = f"The ops of {case.name}. Each row's comment is its share of that call when it was captured."
        lines = [f"# {printable(redact_text(text))}" for text in (heading, *remarks)]
        lines += _block(self._root, 0)
        lines += ["bench:", f"  {in_one_line(case.bench)}:  # the whole call", *_block(whole_keys(case, self._home), 2)]
        if self._arrays:
            with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                for member, data in self._arrays.items():
                    archive.writestr(member, data)
            self.files[_TENSORS] = packed.getvalue()
        return "\n".join([*lines, *self._parts]) + "\n"


def _choose(capture: Capture, share: float, writer: _Writer) -> list[Op]:
    """List the ops by their times, and add those to the config that make up `share` of the time that it can have."""
    alike: dict[tuple[str, str | None], list[CapturedCall]] = defaultdict(list)
    for call in sorted(capture.calls, key=lambda call: -call.time_us):
        alike[call.name, call.why_not].append(call)
    total_us = sum(call.time_us for call in capture.calls if not call.why_not)
    ops, taken_us = [], 0.0
    for (name, why_not), calls in sorted(alike.items(), key=lambda item: -sum(call.time_us for call in item[1])):
        time_us = sum(call.time_us for call in calls)
        is_wanted = share == 1 or taken_us < share * total_us or not taken_us or bool(calls[0].module)
        benches = list(map(writer.add, group_calls(calls))) if is_wanted and not why_not else []
        taken_us += time_us if benches else 0
        count = sum(call.calls for call in calls)
        ops.append(Op(name, count, len(calls), time_us, time_us / writer.whole_us, benches, why_not))
    return ops


def _folder_beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}_files")


def write_config(captured: CapturedCase, path: Path, share: float) -> Captured:
    """Write the config of a capture as a new file, with the ops that make up `share` of the time in ops."""
    folder = _folder_beside(path)
    writer = _Writer(captured, path, folder)
    ops = _choose(captured.capture, share, writer)
    outside = [(name, time_us / writer.whole_us) for name, time_us in captured.capture.outside]
    secrets = [f"{key} holds a secret, so the config lacks it. Pass it as an argument" for key in writer.secrets]
    notices = [*captured.capture.notices, *secrets]
    result = Captured(path, None, captured.case.name, captured.capture.time_us, ops, outside, notices)
    if not any(op.benches for op in ops):
        raise CaseFailed("\n".join([f"{captured.case.name} makes no op that can be captured.", *result.remarks()]))
    text = writer.text(result.remarks())
    with new_files({path: text, **{folder / name: data for name, data in writer.files.items()}}):
        try:
            check_jobs(Jobs(Request(path)).expand(), needs_tools=False)
        except ConfigError as error:
            advice = "the ops make no valid config, so none is written. Try a lower --share"
            raise CaseFailed(f"{advice}. {error}") from None
    return replace(result, folder=folder) if writer.files else result


def capture_to(request: Request, path: Path, classes: Sequence[str], share: float, listener: Listener) -> Captured:
    """Capture a request's one case, and write its config. What can be refused is refused before the case runs."""
    require_new("capture", path, _folder_beside(path))
    if not 0 < share <= 1:
        raise ConfigError(f"the share must be above 0% and at most 100%, not {100 * share:g}%")
    return write_config(capture_case(request, classes, listener), path, share)
