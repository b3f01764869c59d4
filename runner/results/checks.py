"""The `checks` of a result: what came of each probe, how those of several ranks combine, and when that is `checked`."""

from collections.abc import Iterable, Mapping

FIRST_CALL = "first_call"  # the probe without which nothing is checked
PASSED = "passed"
FAILED = "failed"
_SKIPPED = "skipped: "
_NOT_MADE = f"{_SKIPPED}could not be made, "


def not_applicable(why: str) -> str:
    """The status of a probe that has nothing to look for in this case."""
    return _SKIPPED + why


def not_made(why: str) -> str:
    """The status of a probe that was wanted, and could not be made."""
    return _NOT_MADE + why


def leaves_doubt(status: str) -> bool:
    """Whether a status keeps a case from being checked."""
    return status == FAILED or status.startswith(_NOT_MADE)


def is_checked(checks: Mapping[str, str]) -> bool:
    """Whether these probes vouch for the answer: the first call was right, and no other leaves a doubt."""
    return checks.get(FIRST_CALL) == PASSED and not any(map(leaves_doubt, checks.values()))


def merge_checks(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Combine the probes of several ranks or windows. A doubt comes first, then a pass, and then a skip."""
    statuses: dict[str, list[str]] = {}
    for checks in parts:
        for name, status in checks.items():
            statuses.setdefault(name, []).append(status)
    return {
        name: max(seen, key=lambda status: (status == FAILED, leaves_doubt(status), status == PASSED))
        for name, seen in statuses.items()
    }
