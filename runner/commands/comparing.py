"""Verdicts from two stored runs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from runner.analysis import stored
from runner.analysis.verdict import fails
from runner.results.folder import Run
from runner.results.verdicts import Verdict


@dataclass(frozen=True)
class Comparison:
    verdicts: list[Verdict]
    differences: list[str]  # in environment, definitions, code and method
    fails_for_skips: bool  # the new run skipped a case, and fail_on has `skipped`
    exit_code: int
    runs: list[Run]  # the old ones, and then the new
    fail_on: list[str]


def compare_runs(
    old: Sequence[Run], new: Sequence[Run], threshold: float, ignored: Collection[str], fail_on: Collection[str] | None
) -> Comparison:
    """Without `fail_on`, that of the new run counts."""
    if fail_on is None:
        fail_on = [gate for run in new for gate in run.info.config.get("fail_on", ())]
    verdicts = stored.compare(old, new, threshold, ignored)
    skipped = "skipped" in fail_on and any(result.status == "skipped" for run in new for result in run.results)
    failed = skipped or fails(verdicts, strict="inconclusive" in fail_on)
    return Comparison(
        verdicts, stored.differences(old, new, ignored), skipped, int(failed), [*old, *new], list(fail_on)
    )
