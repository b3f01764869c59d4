"""What a warning costs a case while it is measured, and what `accept` gives back."""

import pytest

from runner.warning_codes import summary_of

CODE = """
import time
import torch

def copy(x):
    time.sleep(0.002)
    return x.T.contiguous()

def view(x):
    return x.T

def lazy(x):
    return lambda: copy(x)
"""
BENCH = """
kind: python
tensors: {x: {shape: [8, 8]}}
args: [x]
metrics: {gain: 2 * speedup}
variants:
  copy: {call: "k.py:copy"}
  view: {call: "k.py:view", check: {reference: "k.py:copy"}, require: [time_us < 1e9]}
  lazy: {call: "k.py:lazy"}
"""


@pytest.fixture(autouse=True)
def files(kernrig):
    (kernrig.folder / "k.py").write_text(CODE)
    (kernrig.folder / "b.yaml").write_text(BENCH)


def test_a_false_time_is_an_error_and_a_weak_check_earns_nothing(measure, kernrig):
    copy, view, lazy = measure("b.yaml", code=1).results
    assert (copy.status, copy.metrics["speedup"]) == ("ok", 1)

    assert view.status == "missed"
    assert f'warns of "{summary_of("returns_view")}"' in view.reason
    assert "time_us" in view.metrics
    assert not {"speedup", "gain"} & view.metrics.keys()

    assert (lazy.status, lazy.metrics, lazy.samples_file, lazy.ranks[0].time_us) == ("error", {}, None, None)
    assert lazy.warning_codes == ["returns_work"]  # and no caveat on a time that it does not have
    assert lazy.reason.endswith("set accept: [returns_work]")


def test_accepted_warnings_stay_and_cost_nothing(measure):
    _, view, lazy = measure("b.yaml", "accept=[returns_view,returns_work]").results
    assert (view.accepted, lazy.accepted) == (["returns_view"], ["returns_work"])
    assert view.metrics["gain"] == 2 * view.metrics["speedup"]
    assert "returns_work" in lazy.warning_codes


def test_a_variant_is_told_why_its_baseline_gives_no_speedup(measure):
    _, copy = measure("b.yaml", "variant=[view,copy]", code=1).results
    assert "speedup" not in copy.metrics
    assert f'no speed-up, since the first variant warns of "{summary_of("returns_view")}"' in copy.warnings


def test_an_unknown_code_is_refused(kernrig):
    assert "returns_view" in kernrig("b.yaml", "accept=[return_view]", code=2).stderr


@pytest.mark.slow
def test_ab_holds_the_first_checks_warnings_against_every_round(kernrig):
    for name in ("copy", "view"):
        text = f"{{kind: python, tensors: {{x: {{shape: [8, 8]}}}}, args: [x], call: 'k.py:{name}', threads: 1, "
        (kernrig.folder / f"{name}.yaml").write_text(text + "check: {reference: 'k.py:copy'}}")
    printed = " ".join(kernrig("ab", "copy.yaml", "view.yaml", "mlflow.enabled=false").stdout.split())
    assert "inconclusive" in printed
    assert "not called faster" in printed


def test_a_memo_by_identity_has_no_time_though_nothing_is_checked(measure, kernrig):
    kernrig.write(
        "memo.py",
        """
        import functools, time, torch

        @functools.cache
        def memo(x):
            time.sleep(0.01)
            return x.sin()

        @functools.cache
        def table(x):
            time.sleep(0.01)
            return torch.arange(len(x))

        def with_table(x):
            return x + table(x)

        def empty(x):
            return torch.empty_like(x)
        """,
    )
    variants = ", ".join(f"{name}: {{call: 'memo.py:{name}'}}" for name in ("memo", "table", "with_table", "empty"))
    kernrig.write("m.yaml", f"{{kind: python, tensors: {{x: {{shape: [64]}}}}, args: [x], variants: {{{variants}}}}}")
    results = measure("m.yaml", code=1).results
    assert [result.axes["variant"] for result in results if "remembers" in result.warning_codes] == ["memo"]


def test_an_iterator_that_runs_out_leaves_no_time(measure, kernrig):
    kernrig.write(
        "batches.py",
        """
        import itertools

        def setup(x, variant):
            makers = {"list": iter, "zip": zip, "generator": lambda rows: (row for row in rows)}
            batches = makers.get(variant, itertools.cycle if variant == "cycle" else iter)(list(x))

            def step():
                nonlocal batches
                if next(batches, None) is None and variant == "renewed":
                    batches = iter(list(x))
                    next(batches)

            return step
        """,
    )
    variants = "{list: {}, zip: {}, generator: {}, cycle: {}, renewed: {}}"
    kernrig.write(
        "i.yaml", f"{{kind: python, setup: 'batches.py:setup', tensors: {{x: {{shape: [3]}}}}, variants: {variants}}}"
    )
    results = measure("i.yaml", code=1).results
    spent = [result.axes["variant"] for result in results if "spent_iterator" in result.warning_codes]
    assert spent == ["list", "zip", "generator"]
