"""State that the calls change is restored where that matters, and what they make once is left alone."""

import json

import pytest

SUBJECTS = """
    import time

    import numpy as np
    import torch

    class Cache:
        def __init__(self, keys=None):
            self.keys, self.is_made, self.steps = keys, keys is not None, 0

        def add(self, key):
            if not self.is_made:
                self.keys, self.is_made = key[:0], True
            self.keys = torch.cat([self.keys, key])
            return self.keys

    class Seen:
        # A file is no part of the state, so nothing here is put back.
        def __init__(self, variant):
            self.file = open(f"{FOLDER}/{variant}.seen", "w", buffering=1)

        def __call__(self, value):
            print(value, file=self.file)

    def attribute(x, variant):
        cache, seen = Cache(torch.zeros(16, 4)), Seen(variant)
        return lambda: seen(len(cache.add(x)))

    def empty(x, variant):
        cache, seen = Cache(), Seen(variant)
        return lambda: seen(len(cache.add(x)))

    def appended(x, variant):
        keys, seen = [x.clone() for _ in range(16)], Seen(variant)
        return lambda: (keys.append(x.clone()), seen(len(keys)))

    def keyed(x, variant):
        keys, seen = {index: x.clone() for index in range(16)}, Seen(variant)
        return lambda: (keys.setdefault(len(keys), x.clone()), seen(len(keys)))

    def with_position(x, variant):
        past, position, seen = (np.zeros((16, 4)),), 16, Seen(variant)

        def step():
            nonlocal past, position
            past, position = (np.concatenate([past[0], x.numpy()]),), position + 1
            seen(max(position, len(past[0])))

        return step

    def fixed_cache(x, variant):
        position, seen = [16], Seen(variant)

        def step():
            position[0] += 1
            time.sleep(0.005 * (position[0] > 17))
            seen(position[0])

        return step

    def sorting(values, variant):
        seen = Seen(variant)

        def step():
            is_unsorted = bool(values[0] > values[-1])
            time.sleep(0.005 * is_unsorted)
            values.copy_(values.sort().values) if torch.is_tensor(values) else values.sort()
            seen(is_unsorted)

        return step

    def sorts_numpy(variant):
        return sorting(np.arange(100)[::-1].copy(), variant)

    def sorts_torch(variant):
        return sorting(torch.arange(100.0).flip(0), variant)

    def sorts_list(variant):
        return sorting(list(range(100, 0, -1)), variant)

    def lazy(x, variant):
        cache, seen, made, filled = Cache(torch.zeros(16, 4)), Seen(variant), 0, torch.zeros(8)
        cache.table = None

        def step():
            nonlocal made
            if cache.table is None:
                made += 1
                cache.table = filled.normal_() * 2
            cache.add(x)
            seen((made, len(cache.keys), bool(filled.all())))

        return step

    def counts(x, variant):
        cache, seen = Cache(torch.zeros(16, 4)), Seen(variant)

        def step():
            cache.add(x)
            cache.steps += 1
            seen(cache.steps)

        return step

    def flushes(x, variant):
        pending, seen = [], Seen(variant)

        def step():
            pending.append(x.clone())
            seen(len(pending))
            if len(pending) == 5:
                pending.clear()

        return step

    def trains(x):
        model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Linear(512, 512))
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-6), []

        def step():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        return step

    def infers(x):
        weights = torch.ones(512, 512)
        views = [weights.T, weights[0], weights.numpy(), x]
        return lambda: len(views)

    def arguments(variant):
        return torch.randn(1, 4), Cache(torch.randn(16, 4)), Seen(variant).__call__

    def without_keys():
        return torch.randn(1, 4), Cache(), len

    def attends(q, cache, seen):
        keys = cache.add(q)
        seen([len(keys)])
        return q @ keys.T

    def expected(q, cache, seen):
        return q @ cache.add(q).T
"""


@pytest.fixture
def run(measure, kernrig):
    """Measures functions of SUBJECTS. Gives the result of each, and what its calls have noted."""
    path = kernrig.write("s.py", SUBJECTS + f"\n    FOLDER = {str(kernrig.write('b.yaml', '').parent)!r}\n")

    def run(*setups, code=0, **keys):
        keys = {"kind": "python", "threads": 1, "measure": {"warmup": 3, "samples": 12}, **keys}
        if setups:
            keys |= {
                "tensors": {"x": {"shape": [1, 4]}},
                "variants": {name: {"setup": f"s.py:{name}"} for name in setups},
            }
        results = measure(kernrig.write("b.yaml", json.dumps(keys)), quick=False, code=code).results
        seen = {file.stem: file.read_text().splitlines() for file in path.parent.glob("*.seen")}
        return {result.axes["variant"]: result for result in results}, seen

    return run


def samples_of(seen):
    """What the last samples met. The call that measures memory comes after them."""
    return set(seen[-10:-1])


def test_whatever_grows_or_is_sorted_is_timed_as_it_began(run):
    expected = dict.fromkeys(["attribute", "appended", "keyed", "with_position", "fixed_cache"], "17") | {"empty": "1"}
    expected |= dict.fromkeys(["sorts_numpy", "sorts_torch", "sorts_list"], "True")
    results, seen = run(*expected)
    assert {name: samples_of(seen[name]) for name in expected} == {name: {last} for name, last in expected.items()}
    assert all("state_restored" in result.warning_codes for result in results.values())
    assert results["attribute"].method["restored"] == ["cache"]


def test_what_is_made_once_and_what_counts_the_calls_is_left_alone(run):
    results, seen = run("lazy", "counts", "flushes")
    assert seen["lazy"].count("(1, 17, True)") > 15 and max(seen["lazy"]).startswith("(1,")
    assert results["lazy"].method["restored"] == results["counts"].method["restored"] == ["cache"]
    assert max(map(int, seen["counts"])) > 15
    assert set(seen["flushes"][8:20]) == set("12345") and "restored" not in results["flushes"].method


@pytest.mark.dynamo
def test_memory_counts_each_storage_that_setup_made_once(run):
    results, _ = run("trains", "infers")
    mib = {name: result.metrics["memory_bytes"] / 2**20 for name, result in results.items()}
    assert 1 <= mib["infers"] < 1.01
    assert 4 < mib["trains"] < 6.5  # weights, gradients, two moments, and two more while Adam works


def test_reset_takes_the_name_of_a_variable(run):
    results, seen = run("attribute", reset=["cache"])
    assert set(seen["attribute"][-20:]) == {"17"} and "restored" not in results["attribute"].method
    results, _ = run("attribute", reset=["cash"], code=1)
    assert "'cash'" in results["attribute"].reason and "cache" in results["attribute"].reason


def test_growth_within_a_fixed_batch_has_no_time(run):
    results, _ = run("attribute", measure={"batch": 2, "samples": 3, "warmup": 1}, code=1)
    assert "inputs_drift" in results["attribute"].warning_codes and "time_us" not in results["attribute"].metrics


def test_a_cache_among_the_arguments_is_restored_and_not_shared_with_the_reference(run):
    variants = {"grows": {}, "reset": {"reset": ["cache"]}, "empty": {"inputs": "s.py:without_keys"}}
    keys = {"call": "s.py:attends", "inputs": "s.py:arguments", "check": {"reference": "s.py:expected"}}
    results, _ = run(variants=variants, **keys)
    assert all(result.checked for result in results.values())
    assert [result.method.get("restored") for result in results.values()] == [["cache"], None, ["cache"]]
