"""Cases whose check would not fit beside them in float64, on a real GPU."""

import pytest

from tests.conftest import describe_gpu

pytestmark = pytest.mark.gpu


def test_a_large_case_that_fits_is_checked_and_timed(kernrig):
    is_large = describe_gpu()["memory_bytes"] > 60 * 2**30
    sizes = ("n=2**30", "seq=16384") if is_large else ("n=2**27", "seq=8192")
    results = kernrig.quick("bench=[saxpy,attention]", *sizes, "timeout.case=4m", timeout=500)
    assert [(result["status"], result["checked"]) for result in results] == [("ok", True)] * 2
