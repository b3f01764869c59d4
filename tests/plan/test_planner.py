import pytest

from runner.errors import ConfigError
from tests.planning import machine, names, plan

ONE_SIZE = ("bench=all_reduce", "size=1MiB")
ONE_COPY = ("bench=copy", "size=1MiB")


def devices(*words, **options):
    return [[f"{slot.host}/{slot.device}" for slot in case.slots] for case in plan(*words, **options) if not case.skip]


def test_a_collectives_name_holds_the_usual_axes_and_what_is_not_default():
    assert names(*ONE_SIZE, "reduce=[sum,max]") == [
        "all_reduce[world_size=2,size=1MiB,dtype=float32]",
        "all_reduce[world_size=2,size=1MiB,dtype=float32,reduce=max]",
    ]


def test_an_axis_repeats_no_case_of_an_op_that_ignores_it():
    found = names(*ONE_SIZE, "op=[all_reduce,barrier]", "dtype=[fp32,bf16]")
    assert [name for name in found if "barrier" in name] == ["all_reduce[op=barrier,world_size=2]"]


@pytest.mark.parametrize("gpus", [0, 1, 8])
def test_the_smoke_suite_has_a_kernel_and_a_two_rank_collective_on_any_machine(gpus):
    cases = [case for case in plan(on=[machine(gpus)]) if not case.skip]
    assert any(len(case.slots) == 1 and case.on_gpu == bool(gpus) for case in cases)
    assert any(len(case.slots) == 2 and case.benchmark.kind == "collective" for case in cases)


def test_default_sizes_suit_the_device_but_never_filter_the_users():
    assert max(case.axes["size"] for case in plan("bench=all_reduce")) == 16 * 2**20
    assert max(case.axes["size"] for case in plan("bench=all_reduce", on=[machine(2)])) == 2**30
    assert len(plan("bench=all_reduce", "size=1GiB")) == 1


@pytest.mark.parametrize("suite", ["kernels", "collectives"])
def test_the_built_ins_all_fit_a_gpu_machine(suite):
    assert [case.skip for case in plan(f"suite={suite}", on=[machine(8)]) if case.skip] == []


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (ONE_COPY, [["node/cuda:0"]]),
        ((*ONE_COPY, "device=cpu"), [["node/cpu"]]),
        ((*ONE_COPY, "device=cuda:2"), [["node/cuda:2"]]),
        ((*ONE_COPY, "device=all"), [["node/cuda:0"], ["node/cuda:1"], ["node/cuda:2"]]),
        (ONE_SIZE, [["node/cuda:0", "node/cuda:1"]]),
        ((*ONE_SIZE, "device=[cuda:2,cuda:0]"), [["node/cuda:2", "node/cuda:0"]]),
        ((*ONE_SIZE, "world_size=all"), [["node/cuda:0", "node/cuda:1", "node/cuda:2"]]),
    ],
)
def test_placement(words, expected):
    assert devices(*words, on=[machine(3)]) == expected


def test_a_thousand_ranks_are_planned_without_starting_any():
    (case,) = plan(*ONE_SIZE, "world_size=all", on=[machine(8, f"n{index}") for index in range(128)])
    assert (len(set(case.slots)), case.slots[-1].host, case.backend) == (1024, "n127", "nccl")


@pytest.mark.parametrize(
    ("words", "gpus", "reason"),
    [
        ((*ONE_SIZE, "world_size=4"), 2, "needs 4 GPUs, and has 2"),
        ((*ONE_SIZE, "dtype=int16"), 0, "gloo has no all_reduce for int16"),
        ((*ONE_SIZE, "reduce=bxor", "dtype=int32"), 2, "nccl has no reduce=bxor"),
        ((*ONE_SIZE, "world_size=1"), 1, "does nothing on one rank"),
        (("bench=gather", "size=1MiB", "dtype=complex64"), 2, "nccl has no gather"),
        ((*ONE_SIZE, "backend=nccl"), 0, "nccl needs GPUs"),
        (("bench=all_gather", "size=16"), 0, "rounds to nothing"),
        (("bench=copy", "size=1TiB"), 1, "need 2,048.0 GiB"),
        (("bench=saxpy", "n=1024"), 0, "needs an NVIDIA GPU"),
        ((*ONE_COPY, "device=cuda"), 0, "needs an NVIDIA GPU"),
    ],
)
def test_what_cannot_run_here_is_skipped_with_the_reason(words, gpus, reason):
    (case,) = plan(*words, on=[machine(gpus)])
    assert reason in case.skip


def test_ranks_share_their_hosts_memory_but_not_their_gpus():
    words = ("bench=all_reduce", "size=16GiB", "world_size=[2,8]")
    few, many = plan(*words)
    assert few.skip is None
    assert many.skip.endswith("and cpu has 64.0 GiB")
    assert [case.skip for case in plan(*words, on=[machine(8)])] == [None, None]


def test_a_gpu_that_torch_cannot_use_is_never_replaced_by_the_cpu():
    broken = [machine(gpu_problem="torch was built without CUDA")]
    assert [case.skip for case in plan(*ONE_COPY, on=broken)] == ["torch was built without CUDA"]
    assert devices(*ONE_COPY, "device=cpu", on=broken) == [["node/cpu"]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*ONE_COPY, "device=cuda:2"), "there is no cuda:2"),
        (("bench=reduce", "root=2"), "no rank 2"),
        ((*ONE_SIZE, "bench.all_reduce.group=[1,1]"), "only once"),
        ((*ONE_SIZE, "profile=ncu"), "would hang"),
        ((*ONE_COPY, "bench.copy.x=dtype"), "whole numbers"),
    ],
)
def test_errors(words, cause):
    with pytest.raises(ConfigError, match=cause):
        plan(*words, on=[machine(2)])


def test_a_secret_on_an_axis_stays_out_of_names_but_reaches_the_worker():
    cases = plan("bench=barrier", "env.MY_TOKEN=[first,second]")
    assert [case.env["MY_TOKEN"] for case in cases] == ["first", "second"]
    assert [case.axes["MY_TOKEN"] for case in cases] == ["<redacted>0", "<redacted>1"]


@pytest.mark.parametrize(
    ("keys", "number"),
    [
        ("dtype: float16, low: 0, high: 100000", "100000"),
        ("dtype: int32, fill: 0.5", "0.5"),
        ("dtype: uint8, fill: -1", "-1"),
        ("dtype: int8, fill: arange", "255"),
        ("dtype: uint8, fill: arange", None),
        ("dtype: uint8, high: 256", None),
        ("dtype: float16, fill: -65504", None),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold_is_told_of(kernrig, keys, number):
    (case,) = plan(kernrig.write("b.yaml", f"kind: python\ncall: torch.neg\ntensors: {{x: {{shape: [256], {keys}}}}}"))
    assert [f"cannot hold {number}," in note.text for note in case.notes] == [True] * bool(number)


def test_a_launch_that_fits_no_gpu_is_told_of_without_one(kernrig):
    text = "kind: cuda\ncode: k\nentry: k\non_invalid: skip\naxes: {b: [32, 2048]}\nlaunch: {grid: 1, block: b}"
    assert ["CUDA allows 1,024" in case.skip for case in plan(kernrig.write("b.yaml", text))] == [False, True]
