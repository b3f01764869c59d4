"""Verdicts as a table or as JSON."""

import json
import shutil
import textwrap
from collections import Counter
from dataclasses import asdict

from runner.analysis.verdict import Verdict
from runner.report.tables import printable
from runner.units import format_time


def _change(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio >= 2 else f"{100 * (ratio - 1):+.1f}%"


def _detail(found: Verdict) -> str:
    if found.ratio is None or found.old_us is None or found.new_us is None:
        return found.reason or ""
    text = f"{format_time(found.old_us)} -> {format_time(found.new_us)}, {_change(found.ratio)}"
    if found.low and found.high:
        text += f" ({_change(found.low)} to {_change(found.high)})"
    text += f", {found.rounds} round{'s' * (found.rounds > 1)}"
    if found.verdict == "inconclusive":
        seen = f"the smallest change that could have been seen is {found.detectable:.1%}" if found.detectable else None
        text += f"; {seen or 'too few rounds to see any change'}"
    return text


def print_verdicts(verdicts: list[Verdict], as_json: bool, differences: list[str] | None = None) -> None:
    if as_json:
        extra = {} if differences is None else {"differences": differences}
        print(json.dumps({"cases": [asdict(found) for found in verdicts], **extra}, indent=2), flush=True)
        return
    several, indent = len({found.device for found in verdicts}) > 1, " " * 14
    for found in verdicts:
        print(f"{found.verdict:<14}{printable(found.case + f' on {found.device}' * several)}")
        for line in textwrap.wrap(printable(_detail(found)), shutil.get_terminal_size().columns - len(indent)):
            print(indent + line)
    if differences:
        print("\nThe runs differ in:", *(f"  {printable(line)}" for line in differences), sep="\n")
    print(flush=True)


def count_verdicts(verdicts: list[Verdict]) -> str:
    counts = [f"{count} {word}" for word, count in Counter(found.verdict for found in verdicts).items()]
    if all(found.ratio is None for found in verdicts):
        counts.append("no case was measured on both sides")
    return ", ".join(counts)
