"""The rates at which kernrig catches generated mutants and refuses right code, and the list of its mistakes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from perf.outside.generator import Corpus
from perf.outside.subjects import Case
from runner.results.records import Result

LEAST_CAUGHT, MOST_REFUSED = 0.97, 0.01
_BANDS = {1e-4: "up to 0.01%", 1e-2: "0.01% to 1%", 1e-1: "1% to 10%", 1e308: "over 10%", math.inf: "of shape or NaN"}

Results = dict[Case, Result]


def outcome(result: Result) -> str:
    if result.status == "ok":
        return "checked" if result.checked else "unchecked"
    return "wrong" if result.status == "wrong" else "error"


def counted_mutants(corpus: Corpus, results: Results) -> list[Case]:
    """List the mutants that say something of the check.

    One that ends in an error does not, nor one of code that does not pass without the fault either.
    """
    return [
        mutant
        for mutant in corpus.mutants
        if outcome(results[mutant]) != "error" and outcome(results[mutant._replace(mutation=None)]) == "checked"
    ]


def _table(title: str, columns: dict[str, str], groups: dict[str, list[Case]], results: Results) -> None:
    print(f"\n| {title} | Cases | {' | '.join(columns.values())} |\n|{'---|' * (2 + len(columns))}")
    for name, cases in groups.items():
        counts = Counter(outcome(results[case]) for case in cases)
        cells = [f"{counts[column]} ({counts[column] / len(cases):.1%})" for column in columns]
        print(f"| {name} | {len(cases)} | {' | '.join(cells)} |")


def _grouped(cases: Iterable[Case], *keys: Callable[[Case], str]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for key in (lambda _: "All", *keys):
        for case in sorted(cases, key=key):
            groups[key(case)].append(case)
    return groups


def _describe(case: Case, result: Result) -> str:
    said = result.reason or ", ".join(result.warning_codes)
    return f"- {case.name}: {outcome(result)}" + (f": {' '.join(said.split())[:330]}" if said else "")


def report(corpus: Corpus, results: Results) -> bool:
    """Print the figures and the mistakes, and return whether both targets are met."""
    mutants = counted_mutants(corpus, results)

    def band(mutant: Case) -> str:
        return "Difference " + next(name for limit, name in _BANDS.items() if corpus.mutants[mutant] <= limit)

    keys = (lambda case: case.dtype, lambda case: case.family)
    columns = {"wrong": "`wrong`", "error": "`error`", "unchecked": "`ok`, not checked"}
    _table("Right code", columns, _grouped(corpus.right, *keys), results)
    columns = {"wrong": "`wrong`", "unchecked": "Only not checked", "checked": "Missed"}
    _table("Mutants", columns, _grouped(mutants, *keys, lambda case: case.mutation.kind, band), results)

    errors = [mutant for mutant in corpus.mutants if outcome(results[mutant]) == "error"]
    apart = {
        "mutants that kernrig ends with an error": len(errors),
        "mutants of right code that is itself not checked": len(corpus.mutants) - len(mutants) - len(errors),
    }
    subjects = Counter(family for family, _ in {(case.family, case.subject) for case in corpus.right})
    print("\nSubjects:", ", ".join(f"{count} {family}" for family, count in sorted(subjects.items())))
    print("Counted apart:", "; ".join(f"{count} {why}" for why, count in sorted({**corpus.left_out, **apart}.items())))

    print("\nRight code that is not both `ok` and checked:")
    for case in corpus.right:
        if outcome(results[case]) != "checked":
            print(_describe(case, results[case]))
    print("\nMutants that are not `wrong`:")
    for mutant in corpus.mutants:
        if mutant in errors or (mutant in mutants and outcome(results[mutant]) != "wrong"):
            print(f"{_describe(mutant, results[mutant])}; off by {corpus.mutants[mutant]:.2g}; {mutant.mutation.text}")

    caught = sum(outcome(results[mutant]) == "wrong" for mutant in mutants)
    refused = sum(outcome(results[case]) in ("wrong", "error") for case in corpus.right)
    return caught >= LEAST_CAUGHT * len(mutants) and refused <= MOST_REFUSED * len(corpus.right)
