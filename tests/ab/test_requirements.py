"""`require` in `ab`, whose rounds lack some figures."""

BENCHMARK = """
    kind: python
    call: torch:neg
    tensors: {{x: {{shape: [8]}}}}
    args: [x]
    metrics: {{gain: speedup - 1}}
    variants: {{a: {{}}, b: {{}}, c: {{}}}}
    require: [{}]
"""


def test_a_speedup_is_not_required_of_a_side_with_one_variant(measure, kernrig, capsys):
    file = kernrig.write("b.yaml", BENCHMARK.format("speedup > 200, gain > 200, 0 < memory_bytes < 1MiB"))
    finished = measure("ab", "variant=c", "variant=b", file, "--max-rounds=1")
    assert [result.status for result in finished.results] == ["ok", "ok"]
    told = capsys.readouterr().err
    assert "speedup > 200 is not required" in told and "gain > 200 is not required" in told


def test_a_figure_that_rounds_lack_is_still_held_to_its_requirement(measure, kernrig):
    file = kernrig.write("b.yaml", BENCHMARK.format("speedup > 200, memory_bytes < 8"))
    (verdict,) = measure("ab", "variant=a", "variant=b", file, "--max-rounds=1", code=1).verdicts
    assert verdict.verdict == "failed" and "requires memory_bytes < 8, but memory_bytes is" in verdict.reason
