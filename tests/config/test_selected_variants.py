"""`variant=` may put another variant first, which must not change what a requirement asks for."""

import pytest

from runner.errors import ConfigError
from tests.planning import jobs

THREE = "kind: python\ncall: time.time\nvariants: {a: {}, b: {}, c: {}}\n"


@pytest.mark.parametrize("selected", ["[b,a]", "[b,c]"])
@pytest.mark.parametrize("keys", ["require: [speedup > 1.2]", "metrics: {gain: speedup - 1}\nrequire: [gain > 0]"])
def test_a_required_speed_up_keeps_its_baseline(kernrig, selected, keys):
    file = kernrig.write("v.yaml", THREE + keys)
    with pytest.raises(ConfigError, match="a speed-up over 'a', but this makes 'b' the baseline"):
        jobs(file, f"variant={selected}")
    assert jobs(file, "variant=[a,c]")[0].notices == ()


def test_another_baseline_is_otherwise_announced(kernrig):
    (job,) = jobs(kernrig.write("v.yaml", THREE), "variant=[c,a]")
    assert list(job.config.bench["v"].variants) == ["c", "a"]
    assert "speed-ups in v are over 'c', not over 'a'" in job.notices[0]


@pytest.mark.parametrize(("variant", "status"), [("a", "ok"), ("b", "missed")])
def test_of_variants_that_run_alone_only_the_baseline_needs_no_speed_up(measure, kernrig, variant, status):
    file = kernrig.write("v.yaml", THREE + "require: [speedup > 1.2]")
    (result,) = measure(file, f"variant={variant}", code=int(status != "ok")).results
    assert result.status == status
