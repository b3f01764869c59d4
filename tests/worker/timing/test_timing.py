"""The time is that of the work that was meant, on the data that was checked."""

CHANGERS = """
    import time

    def counts_down(left):
        if left[0] > 0:
            time.sleep(0.01)
        left.zero_()

    def axpy(y, x):
        y.add_(x)

    def overflows(y):
        y.mul_(1e10)

    def needs_ones(copy):
        assert copy.sum() == copy.numel()
        copy.zero_()

    KEPT = {}

    def remembers(x):
        if (key := x.numpy().tobytes()) not in KEPT:
            time.sleep(0.01)
            KEPT[key] = 2 * x
        return KEPT[key].clone()
"""
CHANGES = """
    kind: python
    tensors: {x: {shape: [8, 8]}, y: {shape: [8, 8], fill: ones}}
    measure: {warmup: 10, samples: 3}
    variants:
      counter: {call: "c.py:counts_down", args: ["y[0]"]}
      axpy: {call: "c.py:axpy", args: [y, x]}
      overflow: {call: "c.py:overflows", args: [y]}
      copy: {call: "c.py:needs_ones", args: [y.T.contiguous()], reset: [y]}
      memo: {call: "c.py:remembers", args: [x], check: {expect: {result: 2 * x}}}
"""


def by_variant(finished):
    return {result.axes["variant"]: result for result in finished.results}


def test_inputs_are_restored_where_their_change_matters(measure, kernrig):
    kernrig.write("c.py", CHANGERS)
    found = by_variant(measure(kernrig.write("c.yaml", CHANGES), quick=False, code=1))
    restored = {name: result.method.get("restored") for name, result in found.items()}
    assert restored == {"counter": ["y"], "axpy": None, "overflow": ["y"], "copy": None, "memo": None}
    assert found["counter"].metrics["time_us"] >= 10_000  # a sleep is never short
    assert "reset: [y]" in " ".join(found["counter"].warnings)
    assert not {"inputs_restored", "inputs_drift"} & set(found["axpy"].warning_codes)
    assert ("remembers" in found["memo"].warning_codes, found["memo"].status) == (True, "error")


UNDONE = """
    import time
    from concurrent.futures import ThreadPoolExecutor

    import torch
    import torch.distributed as dist

    POOL = ThreadPoolExecutor(1)

    def slowly(x):
        time.sleep(0.02)
        return 2 * x

    def future(x):
        return POOL.submit(slowly, x)

    def forgets(x):
        POOL.submit(slowly, x)

    def waits(x):
        POOL.submit(slowly, x).result()

    def closure(x):
        return lambda: slowly(x)

    def module(x):
        return torch.nn.ReLU()

    async def later(x):
        return x

    def coroutine(x):
        return later(x)

    def generator(x):
        return (each for each in x)

    def handle(x):
        return dist.all_reduce(x, async_op=True)
"""
CALLS = """
    kind: python
    tensors: {x: {shape: [8], fill: ones}}
    args: [x]
    measure: {batch: 1}
    variants:
      future: {call: "u.py:future", check: {expect: {result: 2 * x}}}
      forgets: {call: "u.py:forgets"}
      waits: {call: "u.py:waits"}
      closure: {call: "u.py:closure"}
      module: {call: "u.py:module"}
      coroutine: {call: "u.py:coroutine"}
      generator: {call: "u.py:generator"}
      handle: {call: "u.py:handle", axes: {world_size: 2}, reset: [x], check: {expect: {x: 2 * x}}}
"""


def test_work_that_a_call_leaves_undone_is_waited_for_refused_or_warned_of(measure, kernrig):
    kernrig.write("u.py", UNDONE)
    found = by_variant(measure(kernrig.write("u.yaml", CALLS), code=1))
    assert found["future"].checked and found["future"].metrics["time_us"] >= 20_000
    assert found["forgets"].metrics["time_us"] >= 20_000
    assert (found["handle"].status, found["handle"].checked) == ("ok", True)
    for code, names in {"waited_for_thread": ["forgets"], "returns_work": ["closure", "module"]}.items():
        assert [name for name, result in found.items() if code in result.warning_codes] == names
    for name in ("coroutine", "generator"):
        assert (found[name].status, f"gives a {name}" in found[name].reason) == ("error", True)
