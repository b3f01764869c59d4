"""The rule by which axes select and override discovered cases, on generated suites."""

import itertools
import random

import pytest

from runner.plan.discovered import discovered_rows
from runner.protocol import DiscoveredCase, Discovery
from tests.planning import jobs


@pytest.mark.parametrize("seed", range(12))
def test_each_test_gets_the_values_that_it_has_or_can_take(seed, tmp_path):
    draw = random.Random(seed)
    asked = draw.sample(range(6), 2)
    cases, expected = [], set()
    for test, sort in enumerate(draw.choices(["crossed", "joint", "opaque", "without"], k=6)):
        ns, ms = draw.sample(range(6), 3), draw.sample(range(6), 3)
        pairs = list(zip(ns, ms, strict=True) if sort == "joint" else itertools.product(ns, ms))
        rows = [{"m": m} for m in ms] if sort == "without" else [{"n": n, "m": m} for n, m in pairs]
        plain = () if sort == "opaque" else ("n", "m")
        cases += [DiscoveredCase(test=f"t{test}", parameters=row, plain=plain) for row in rows]
        if sort == "crossed":
            expected |= {(f"t{test}", n, m) for n in asked for m in ms}
        else:
            expected |= {(f"t{test}", row.get("n"), row["m"]) for row in rows if row.get("n", asked[0]) in asked}

    file = tmp_path / "b.yaml"
    file.write_text("kind: pytest\nsource: .")
    (job,) = jobs(file, f"n={asked}")
    planned = []
    for row in discovered_rows(job, job.config.bench["b"], Discovery(cases=cases)):
        (cells,) = row.grid.rows()
        given = row.case.parameters | row.case.overrides  # what the worker runs must be what the name says
        assert {name: value for name, (value, _) in cells.items()} == {"test": row.case.test, **given}
        planned.append((row.case.test, given.get("n"), given["m"]))
    assert len(planned) == len(expected) and set(planned) == expected
