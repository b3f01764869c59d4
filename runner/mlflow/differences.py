"""The tags, commits and settings that tell runs apart."""

from collections import defaultdict
from typing import NamedTuple

from runner.mlflow import layout
from runner.mlflow.figures import Figures
from runner.mlflow.keys import safe_key

_CODE_TAG = "kernrig.code"


class Trait(NamedTuple):
    part: str  # "tags" or "params"
    name: str

    @property
    def column(self) -> str:
        return f"{self.part}.`{safe_key(self.name)}`"

    def word(self, value: str) -> str:
        if self.name == layout.COMMIT_TAG:
            return f"commit={value[:7]}"
        return f"{self.name.removeprefix('kernrig.').removeprefix('version.')}={value}"


def _traits(figures: Figures) -> dict[Trait, str]:
    """The most telling come first. The code's hash tells least, and so comes last."""
    run, series = figures.run, figures.series
    tags = layout.baseline_tag(series) | layout.origin_tags(run)
    code = tags.pop(_CODE_TAG, None)
    traits = {Trait("tags", name): value for name, value in tags.items()}
    traits |= {Trait("params", name): value for name, value in layout.settings(run, series).items()}
    last = {"kernrig.device_name": layout.device_name(run, series), _CODE_TAG: code}
    return traits | {Trait("tags", name): value for name, value in last.items() if value}


def differences(shown: list[Figures]) -> list[dict[Trait, str | None]]:
    """For each series, its values of the traits in which its benchmark differs from run to run."""
    if len({figures.run.id for figures in shown}) < 2:
        return [{} for _ in shown]
    described = [(figures.series.points[0].result.bench, figures.run.id, _traits(figures)) for figures in shown]
    values: dict[str, dict[Trait, dict[str, set[str]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    runs: dict[str, set[str]] = defaultdict(set)
    for bench, run_id, traits in described:
        runs[bench].add(run_id)
        for trait, value in traits.items():
            values[bench][trait][run_id].add(value)
    differing = {
        bench: [trait for trait, by_run in found.items() if len({frozenset(by_run[run]) for run in runs[bench]}) > 1]
        for bench, found in values.items()
    }
    return [{trait: traits.get(trait) for trait in differing.get(bench, [])} for bench, _, traits in described]
