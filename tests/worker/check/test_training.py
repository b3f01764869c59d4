"""A step that keeps a state is held to the reference's, by its results and by what it does to that state."""

import json

import pytest

pytestmark = pytest.mark.dynamo  # which an optimizer imports

STEPS = """
    import itertools
    import time

    import torch
    from torch import nn

    def network():
        # The first bias has a gradient of zero but for rounding, which Adam makes a whole step of.
        return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 16))

    OPTIONS = {
        "fused": {"fused": True},
        "foreach": {"foreach": True},
        "lr": {"lr": 1.02e-4},
        "beta1": {"betas": (0.85, 0.999)},
        "beta2": {"betas": (0.9, 0.99)},
        "decay": {"weight_decay": 0.0},
    }

    def train(x, variant):
        model, scales = network(), itertools.cycle([1.0, 2.0] if variant.endswith("_cycle") else [1.0])
        optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 1e-4, **OPTIONS.get(variant, {})})
        model[0].weight.requires_grad_(variant != "frozen")

        def step():
            if variant != "piles_up":
                optimizer.zero_grad()
            with torch.autocast("cpu", enabled=variant == "autocast"):
                loss = (model(x * next(scales)).float() - x).square().mean()
            if variant != "no_backward":
                loss.backward()
            last = model[4].weight.data[-1, -1].clone()
            if variant != "no_step":
                optimizer.step()
            if variant == "last_value":
                model[4].weight.data[-1, -1] = last
            return loss.detach()

        return step

    def plain(x):
        return train(x, "plain")

    def by_hand(x, variant):
        net = network()
        weights, count = list(net.parameters()), 0
        first, second = ([torch.zeros_like(w) for w in weights] for _ in range(2))
        scale = 2 if variant == "other_moments" else 1

        def step():
            nonlocal count
            count += 1
            loss = (net(x) - x).square().mean()
            with torch.no_grad():
                for w, g, m, v in zip(weights, torch.autograd.grad(loss, weights), first, second):
                    m.lerp_(scale * g, 0.1)
                    v.lerp_(g * g, 0.001)
                    size = (v / (1 - 0.999**count)).sqrt() + 1e-8
                    w.mul_(1 - 1e-6).sub_(1e-4 * m / scale / (1 - 0.9**count) / size)
            return loss.detach()

        return step

    def gradients(x, variant):
        model = network()

        def step():
            model.zero_grad()
            loss = model(x).square().mean()
            if variant != "no_backward":
                loss.backward()
            return loss.detach()

        return step

    def accumulate(x, variant, period=4):
        model, count = nn.Linear(16, 16), itertools.count(1)
        optimizer = torch.optim.AdamW(model.parameters(), fused=variant == "fused")

        def step():
            model(x).square().mean().backward()
            if next(count) % period == 0:
                if variant != "no_step":
                    optimizer.step()
                if variant != "piles_up":
                    optimizer.zero_grad()

        return step

    def accumulate_long(x, variant):
        return accumulate(x, variant, 1000)

    def accumulate_by_hand(x, variant):
        model, count = nn.Linear(16, 16), 0

        def step():
            nonlocal count
            count += 1
            model(x).square().mean().backward()
            if count % 5 == 0:
                for w in model.parameters():
                    w.data.sub_(w.grad, alpha=0.0 if variant == "no_step" else 0.01)
                model.zero_grad()

        return step

    def scheduled(x, variant):
        model, log = nn.Linear(16, 16), {"time": 0.0, "loss": 0.0, "losses": [], "own": 0}
        optimizer = torch.optim.AdamW(model.parameters(), fused=variant == "fused")
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000 if variant == "slower" else 1000)

        def bare():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        def step():
            loss = bare()
            if variant != "no_schedule":
                schedule.step()
            if variant == "quiet":
                log["own"] += 1
            else:
                log.update(time=time.perf_counter(), loss=log["loss"] + loss.item())
                log["losses"].append(loss.item())
            return loss

        return bare if variant == "bare" else step

    def decode(x, variant):
        keys = x.new_ones(4, 16)

        def step():
            nonlocal keys
            longer = torch.cat([keys, x])
            keys = keys if variant == "forgets" else longer
            return x @ longer.T

        return step

    MODEL = nn.Linear(16, 16)
    OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=1e-3, momentum=0.9)

    def on_globals(x, factor=1):
        OPTIMIZER.zero_grad()
        (factor * MODEL(x).square().mean()).backward()
        OPTIMIZER.step()

    def twice_as_far(x):
        on_globals(x, 2)
"""


@pytest.fixture
def run(measure, kernrig):
    kernrig.write("t.py", STEPS)

    def run(variants, code=0, **keys):
        keys = {"kind": "python", "tensors": {"x": {"shape": [8, 16]}}, "threads": 1, "variants": variants, **keys}
        keys.setdefault("check", {"variant": "plain"})
        results = measure(kernrig.write("b.yaml", json.dumps(keys)), code=code).results
        return {result.axes["variant"]: result for result in results if result.axes["variant"] != "plain"}

    return run


def named(*names):
    return {name: {} for name in ("plain", *names)}


def assert_checked(results):
    outcomes = {
        name: (result.reason, result.checks["training_step"], result.checked) for name, result in results.items()
    }
    assert outcomes == dict.fromkeys(results, (None, "passed", True))


def test_the_same_training_by_other_means_is_checked(run):
    variants = named("same", "fused", "foreach", "autocast") | {"by_hand": {"setup": "t.py:by_hand"}}
    assert_checked(run(variants, setup="t.py:train"))


def test_a_step_that_trains_otherwise_is_wrong(run):
    faults = ["no_backward", "no_step", "lr", "beta1", "beta2", "decay", "frozen", "piles_up", "last_value"]
    results = run(named(*faults), setup="t.py:train", code=1)
    assert {name: result.checks["training_step"] for name, result in results.items()} == dict.fromkeys(faults, "failed")
    assert "after step 1, state model.0.weight is as it began" in results["no_step"].reason


def test_a_reference_may_be_a_setup_of_its_own(run):
    results = run({"fused": {}, "lr": {}}, setup="t.py:train", check={"reference": "t.py:plain"}, code=1)
    assert results.pop("lr").checks["training_step"] == "failed"
    assert_checked(results)


def test_an_iterator_of_batches_stays_in_step(run):
    variants = {"plain_cycle": {}, "same_cycle": {}}
    assert_checked({"same": run(variants, setup="t.py:train", check={"variant": "plain_cycle"})["same_cycle"]})


def test_state_that_cannot_be_paired_is_not_checked_unless_it_is_ignored(run):
    variants = {"plain": {"setup": "t.py:train"}, "other_moments": {}}
    (result,) = run(variants, setup="t.py:by_hand").values()
    assert not result.checked and "check.ignore: [state optimizer.state]" in result.warnings[0]
    assert_checked(run(variants, setup="t.py:by_hand", check={"variant": "plain", "ignore": ["state optimizer.state"]}))
    (result,) = run(
        variants, setup="t.py:by_hand", check={"variant": "plain", "ignore": ["state nil"]}, code=1
    ).values()
    assert "'state nil', which is not in the state" in result.reason


@pytest.mark.parametrize(("setup", "fault"), [("gradients", "no_backward"), ("decode", "forgets")])
def test_gradients_and_a_cache_are_state_too(run, setup, fault):
    results = run(named("same", fault), setup=f"t.py:{setup}", code=1)
    assert results.pop(fault).status == "wrong"
    assert_checked(results)


def test_a_reference_that_shares_the_model_starts_where_the_code_did(run):
    variants = {"same": {"call": "t.py:on_globals"}, "far": {"call": "t.py:twice_as_far"}}
    results = run(variants, args=["x"], check={"reference": "t.py:on_globals"}, code=1)
    assert "the update of state" in results.pop("far").reason
    assert_checked(results)


@pytest.mark.parametrize(
    ("setup", "faults"), [("accumulate", ["no_step", "piles_up"]), ("accumulate_by_hand", ["no_step"])]
)
def test_the_steps_go_on_until_the_reference_has_updated_its_weights(run, setup, faults):
    results = run(named("fused", *faults), setup=f"t.py:{setup}", code=1)
    assert [results.pop(fault).checks["training_step"] for fault in faults] == ["failed"] * len(faults)
    assert_checked(results)


@pytest.mark.parametrize(("setup", "repeat"), [("accumulate_long", True), ("accumulate", False)])
def test_an_update_that_is_out_of_reach_is_not_checked_unless_it_is_ignored(run, setup, repeat):
    check = {"variant": "plain", "repeat": repeat}
    (result,) = run(named("no_step"), setup=f"t.py:{setup}", check=check).values()
    assert not result.checked and "check.ignore: [state optimizer]" in result.warnings[0]
    assert_checked(run(named("same"), setup=f"t.py:{setup}", check=check | {"ignore": ["state optimizer"]}))


def test_a_schedule_must_move_as_the_references_does_but_a_log_need_not(run):
    faults = ["no_schedule", "slower", "bare"]
    results = run(named("fused", "quiet", *faults), setup="t.py:scheduled")
    for result in map(results.pop, faults):
        assert not result.checked and "param_groups[0]['lr']" in result.warnings[0]
    assert_checked(results)
    check = {"variant": "plain", "ignore": ["state schedule", "state bare.optimizer.param_groups"]}
    assert_checked(run(named("no_schedule"), setup="t.py:scheduled", check=check))
