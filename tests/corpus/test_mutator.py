"""The mutator of perf/checks.py, and its rule for whether an answer really differs."""

import math
import random

import pytest
import torch

from perf.outside import mutator
from perf.outside.answers import difference, really_differs


def norm_with(epsilon):
    @torch.no_grad()
    def norm(x, centred=True):
        if centred:
            x = x - x.mean(dim=1, keepdim=True)
        if x.dim() > 9:
            x = x + 777
        x = x + epsilon
        return x / x.square().sum(dim=1, keepdim=True).sqrt() * 0.5

    return norm


class Doubled(torch.nn.Identity):
    def forward(self, x):
        return super().forward(x) * 2


NORM = norm_with(0.25)
X = torch.arange(9.0, dtype=torch.float64).view(3, 3).square()


@pytest.fixture(scope="module")
def mutations():
    mutator.index_functions()
    return mutator.reached_mutations(lambda: Doubled()(NORM(X)), (__file__,))


@pytest.mark.parametrize(
    ("kind", "change", "faulty"),
    [
        ("operator", "x + epsilon -> x - epsilon", lambda: 2 * norm_with(-0.25)(X)),
        ("statement", "x = x + epsilon -> pass", lambda: 2 * norm_with(0)(X)),
        ("constant", "0.5 -> 1.0", lambda: 4 * NORM(X)),
        ("constant", ": 2 -> 3", lambda: 3 * NORM(X)),
        ("dimension", "1 -> 1 - 1", lambda: 2 * NORM(X - X.mean(0), centred=False)),
    ],
)
def test_a_fault_is_what_its_text_says_and_lasts_only_while_planted(mutations, kind, change, faulty):
    mutation = next(mutation for mutation in mutations if mutation.kind == kind and mutation.text.endswith(change))
    right = Doubled()(NORM(X))
    with pytest.raises(KeyError), mutator.planter(mutation)():
        answer = Doubled()(NORM(X))
        raise KeyError
    torch.testing.assert_close(answer, faulty())
    assert not torch.allclose(answer, right)
    assert torch.equal(Doubled()(NORM(X)), right)


def test_lines_that_do_not_run_are_not_mutated(mutations):
    assert mutations and not [mutation for mutation in mutations if "777" in mutation.text]


def test_a_seed_fixes_the_order_of_all_mutations(mutations):
    first, again, other = (list(mutator.shuffled(mutations, random.Random(seed))) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(mutations)


def test_a_difference_counts_from_one_step_of_the_dtype():
    size = difference([X, X * 1.005], [X, X])
    assert size == pytest.approx(0.005)
    assert [really_differs(size, dtype) for dtype in (torch.float16, torch.bfloat16)] == [True, False]
    assert not really_differs(difference([X + 1e-12], [X]), torch.float32)
    assert difference([X / X], [X / X]) == 0
    assert difference([X / X], [X]) == difference([X[0]], [X]) == math.inf
