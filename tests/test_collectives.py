import pytest

from runner.collectives import bandwidths, layout


# Figures that users of nccl-tests published in NVIDIA/nccl-tests#78, #128, #214, #314 and NVIDIA/nccl#1435.
@pytest.mark.parametrize(
    ("op", "ranks", "size", "element", "count", "time_us", "algbw", "busbw"),
    [
        ("all_reduce", 256, 2**30, 4, 2**28, 29896, 35.92, 71.55),
        ("all_gather", 2, 48 * 2**20, 2, 12 * 2**20, 237.9, 211.57, 105.78),
        ("all_to_all", 8, 2**20, 4, 32768, 58.14, 18.04, 15.78),
        ("sendrecv", 2, 8192, 4, 2048, 31.76, 0.26, 0.26),
        ("reduce_scatter", 8, 256, 4, 8, 24.01, 0.01, 0.01),
    ],
)
def test_figures_are_nccl_tests(op, ranks, size, element, count, time_us, algbw, busbw):
    assert layout(op, size, element, ranks) == (count, size)
    assert bandwidths(op, size, ranks, time_us) == pytest.approx((algbw, busbw), abs=0.011)


def test_chunks_are_rounded_to_16_bytes():
    assert layout("all_gather", 2**20, 4, 3) == (87380, 1048560)
    assert layout("scatter", 127, 4, 8) == (0, 0)
    assert layout("all_reduce", 7, 2, 3) == (3, 6)


@pytest.mark.parametrize(("op", "factor"), [("broadcast", 1), ("reduce", 1), ("gather", 0.75), ("scatter", 0.75)])
def test_bus_factors_of_rooted_ops(op, factor):
    assert bandwidths(op, 1000, 4, 1.0) == (1.0, factor)
