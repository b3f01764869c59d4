"""The calls that the rounds of `ab` come to, on real processes."""

STEP = """
    import random

    def step():
        with open("log", "a") as log:
            print(random.random(), file=log)
"""


def test_each_round_draws_other_values_and_both_sides_the_same(kernrig):
    kernrig.write("m.py", STEP)
    file = kernrig.write("b.yaml", "kind: python\ncall: m.py:step\nthreads: 1\nmeasure: {isolate: true}")

    def distinct_draws(rounds):
        (kernrig.folder / "log").unlink(missing_ok=True)
        kernrig.quick("ab", file, file, "measure.batch=1", "measure.samples=3", f"--max-rounds={rounds}")
        return len(set((kernrig.folder / "log").read_text().split()))

    assert 2 * 3 <= distinct_draws(3) - distinct_draws(1) < 4 * 3


def test_a_steady_median_does_not_end_a_round(kernrig):
    kernrig.write("m.py", "def step():\n    sum(range(2000))")
    file = kernrig.write("b.yaml", "kind: python\ncall: m.py:step\nthreads: 1")
    kernrig("ab", file, file, "--max-rounds=3", "measure.warmup=1", "mlflow.enabled=false")
    assert {result["method"]["stop"] for result in kernrig.results()} == {"budget"}
