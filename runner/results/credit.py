"""What follows from a case's warnings: whether it has a time, and whether that time may be held against another.

Tables, winners, `require`, verdicts and MLflow all ask here. Each function takes the rounds of one case.
"""

from collections.abc import Collection, Iterable, Sequence

from runner.results.records import Result
from runner.warning_codes import Consequence, base_code, consequence_of, summary_of

WITHOUT_CREDIT = (Consequence.NO_TIME, Consequence.NO_CREDIT)
BEARING_ON_FIGURES = (*WITHOUT_CREDIT, Consequence.CAVEAT)
_CLOCKS = {"host": "the host's clock", "event": "events", "graph": "events", "cupti": "CUPTI"}


def accepted_among(codes: Iterable[str], accept: Collection[str]) -> list[str]:
    """The codes among these that `accept` names, whole or without what they are about."""
    return [code for code in codes if code in accept or base_code(code) in accept]


def warnings_with(rounds: Iterable[Result], consequences: Collection[Consequence]) -> dict[str, str]:
    """The text by code of each warning that has one of these consequences, and was not accepted."""
    return {
        code: text
        for result in rounds
        for code, text in zip(result.warning_codes, result.warnings, strict=False)  # the first release stored no codes
        if consequence_of(code) in consequences and code not in result.accepted
    }


def codes_with(rounds: Iterable[Result], consequences: Collection[Consequence] = BEARING_ON_FIGURES) -> list[str]:
    """The codes of `warnings_with`, sorted, and without what they are about."""
    return sorted(set(map(base_code, warnings_with(rounds, consequences))))


def has_credit(rounds: Iterable[Result]) -> bool:
    """Whether a case's time can earn a speed-up, a win, `faster` or a met requirement."""
    return not warnings_with(rounds, WITHOUT_CREDIT)


def in_words(codes: Iterable[str]) -> str:
    """Quote each of these warnings by its few words."""
    quoted = [f'"{summary}"' for summary in dict.fromkeys(map(summary_of, codes))]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def warns_of(codes: Iterable[str]) -> str:
    return f"warns of {in_words(codes)}"


def why_no_credit(rounds: Iterable[Result]) -> str | None:
    """Say which warnings keep a time from earning anything, beginning with `warns of`."""
    codes = codes_with(rounds, WITHOUT_CREDIT)
    return warns_of(codes) if codes else None


def how_to_accept(codes: Iterable[str]) -> str:
    return f"If that is meant, set accept: [{', '.join(dict.fromkeys(map(base_code, codes)))}]"


def clocks_of(rounds: Iterable[Result]) -> tuple[str, ...]:
    """Name the clocks that gave these results their times. A graph is timed with events too."""
    timers = (result.method.get("timer") for result in rounds if "time_us" in result.metrics)
    return tuple(dict.fromkeys(_CLOCKS.get(timer, timer) for timer in timers if timer))


def why_clocks_differ(rounds: Iterable[Result]) -> str | None:
    """Say that these results were timed with several clocks, if so. No ratio of such times means anything."""
    clocks = clocks_of(rounds)
    if len(clocks) < 2:
        return None
    return f"the times are from different clocks: {' and '.join(clocks)}. Set measure.timer=host for all of them"


def why_baseline_is_unfit(rounds: Sequence[Result], baseline: Sequence[Result]) -> str | None:
    """Say why a case's time cannot be held against this baseline's, whatever its own credit."""
    if why := why_no_credit(baseline):
        return f"the first variant {why}"
    return why_clocks_differ([*baseline, *rounds])


def can_be_compared(rounds: Sequence[Result], baseline: Sequence[Result]) -> bool:
    """Whether a case may have a speed-up over another."""
    return has_credit(rounds) and not why_baseline_is_unfit(rounds, baseline)
