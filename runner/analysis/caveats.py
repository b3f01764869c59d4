"""The warnings that a verdict must not keep quiet about."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from runner.results.records import Result
from runner.results.verdicts import Verdict

# A time may not be that of the work.
OF_THE_CODE = (
    "returns_work",
    "busy_thread",
    "remembers",
    "follows_no_input",
    "inputs_drift",
    "ran_eagerly",
    "recompiled",
    "timed_by_host",
    "other_stream",
    "empty_events",
    "lost_records",
    "interpreter",
    "shadowed",
)
_OF_THE_MACHINE = ("crowded_threads", "shared_gpu", "throttled")
_STALLED = "waiting may hide a change. Stop other work, or lower `threads`"


def caveats(side: str, rounds: Sequence[Result], codes: Collection[str]) -> list[str]:
    """What was seen in at least half of the rounds. Fewer do not decide a verdict."""
    # Results of the first release have warnings without codes.
    texts = {code: text for each in rounds for code, text in zip(each.warning_codes, each.warnings, strict=False)}
    counts = Counter(code for each in rounds for code in set(each.warning_codes))
    return [
        f"side {side}: {text.partition('. ')[0]}"
        for code, text in texts.items()
        if code.partition(":")[0] in codes and 2 * counts[code] >= len(rounds)
    ]


def with_remarks(verdict: Verdict, remarks: Sequence[str]) -> Verdict:
    return replace(verdict, reason="; ".join(filter(None, [verdict.reason, *remarks])) or None)


def allow_for_the_machine(verdict: Verdict, old: Sequence[Result], new: Sequence[Result]) -> Verdict:
    """Threads that wait for a core can take a thousand times as long, so slower code may read `same` or `faster`.

    A `slower` stands, since a gate must not let a slowdown through because the machine was busy.
    """
    verdict = with_remarks(verdict, [*caveats("A", old, _OF_THE_MACHINE), *caveats("B", new, _OF_THE_MACHINE)])
    suspects = {"faster": [old], "same": [old, new]}.get(verdict.verdict, [])
    if any(caveats("", rounds, ["crowded_threads"]) for rounds in suspects):
        return with_remarks(replace(verdict, verdict="inconclusive", detectable=None), [_STALLED])
    return verdict
