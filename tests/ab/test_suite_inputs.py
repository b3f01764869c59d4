"""The guard on inputs, for the suites that a project already has."""

import json

PYTEST = """
    import library, numpy as np, pytest

    @pytest.fixture
    def rows():
        return np.random.rand({0})

    def test_changed(benchmark, rows):
        benchmark(np.sum, rows)

    N, _M, OTHER = {0}, {0}, {0}

    def helper(): return sum(range(_M))
    def test_changed_global(benchmark): benchmark(lambda: sum(range(N)))
    def test_changed_literal(benchmark): benchmark(lambda: sum(range({0})))
    def test_changed_helper(benchmark): benchmark(lambda: helper())
    def test_kept_library(benchmark): benchmark(lambda: library.work(7))

    def test_kept(benchmark, tmp_path):
        benchmark(lambda: (tmp_path / "out").write_text("x"))
"""
ASV = """
    import numpy as np

    class Changed:
        def setup(self):
            self.rows = np.random.rand({0})

        def time_sum(self):
            self.rows.sum()

    class ChangedAttribute:
        n = {0}

        def time_sum(self):
            sum(range(self.n))

    class Kept:
        timeout = {0}

        def setup(self):
            self.rows, self.out = np.random.rand(999), np.empty(999)

        def time_root(self):
            np.sqrt(self.rows, out=self.out)
"""


def test_what_fixtures_and_set_up_make_is_compared(kernrig):
    runs = []
    for folder, n_rows in (("old", 1000), ("new", 500)):
        kernrig.write(f"{folder}/test_rows.py", PYTEST.format(n_rows))
        kernrig.write(f"{folder}/library.py", f"BLOCK = {n_rows}\ndef work(n): return BLOCK + n + {n_rows}")
        kernrig.write(f"{folder}/suite/__init__.py", "")
        kernrig.write(f"{folder}/suite/rows.py", ASV.format(n_rows))
        text = "bench: {p: {kind: pytest, source: test_rows.py}, a: {kind: asv, source: suite}}"
        kernrig.quick(kernrig.write(f"{folder}/b.yaml", text), "rounds=2", "threads=1")
        runs.append(kernrig.latest)
    cases = json.loads(kernrig("compare", *runs, "--json", code=1).stdout)["cases"]
    told = [("changed" in case["case"].lower(), "different inputs" in (case["reason"] or "")) for case in cases]
    assert sorted(told) == 3 * [(False, False)] + 6 * [(True, True)]
