"""The examples of JAX, Numba and Warp on a GPU. Each is skipped where its package is missing."""

import importlib.metadata

import pytest

from tests.support.shipped import ROOT

pytestmark = pytest.mark.gpu

# The time of only queueing so much work would give a bandwidth that no GPU has.
_LARGE, _MOST_GB_S = 2**27, 10_000


def require(start):
    if not any(package.name.replace("_", "-").startswith(start) for package in importlib.metadata.distributions()):
        pytest.skip(f"{start} is not installed")


@pytest.mark.parametrize(
    ("package", "example", "words", "timer"),
    [
        ("jax-cuda", "jax_softmax", [f"n={_LARGE // 256}"], "host"),
        ("jax-cuda", "jax_softmax", [f"n={_LARGE // 256}", "measure.timer=cupti"], "cupti"),
        ("numba-cuda", "numba_axpy", [f"n={_LARGE}", "variant=gpu"], "event"),
        ("warp-lang", "warp_axpy", [f"n={_LARGE}"], "event"),
    ],
)
def test_an_example_is_checked_and_its_work_is_in_its_time(kernrig, package, example, words, timer):
    require(package)
    (result,) = kernrig.quick(ROOT / f"examples/{example}.yaml", *words)
    assert (result["status"], result["checked"]) == ("ok", True), (result["reason"], result["warnings"])
    assert result["device"].startswith("cuda") and result["method"]["timer"] == timer
    assert "fallback" not in result["method"] and "held" not in result["method"]
    assert result["metrics"]["bandwidth_gb_s"] < _MOST_GB_S
