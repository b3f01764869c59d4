"""Drawing the right cases and the mutants of a seed. kernrig has no say in which are kept."""

import fnmatch
import itertools
import multiprocessing
import random
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_leaves

from perf.outside import mutator
from perf.outside.answers import SAME, difference, really_differs
from perf.outside.subjects import FAMILIES, MOST_SAMPLES, Case

_ELEMENTS = range(4, 50_000)  # in the largest tensor of a sample that may be drawn
_TRIES = 6  # mutations, for each mutant that is wanted
_LIMIT_S = 20  # of CPU time for one trial, since a mutant may never end
_LIMIT_BYTES = 2**31


@dataclass
class Corpus:
    """The cases of a seed, and the count of those that were not kept, by the reason."""

    right: list[Case] = field(default_factory=list)
    mutants: dict[Case, float] = field(default_factory=dict)  # each with its difference in float64
    left_out: Counter[str] = field(default_factory=Counter)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _LIMIT_BYTES, resource.RLIM_INFINITY))
    warnings.simplefilter("ignore")


def _attempt(function: Callable[[Case], Any], case: Case) -> Any:
    signal.setitimer(signal.ITIMER_PROF, _LIMIT_S)
    try:
        return function(case)
    except Exception:
        return None


class _Child:
    """A process for trials, which is replaced when a mutant has ended it."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _limit_memory)

    def attempt(self, function: Callable[[Case], Any], case: Case) -> Any:
        """Give what the function returns, or None if it raises, hangs or crashes."""
        try:
            return self.pool.submit(_attempt, function, case).result()
        except BrokenProcessPool:
            self.__init__()
            return None


def _draw_sample(case: Case) -> Case:
    samples = itertools.islice(FAMILIES[case.family].samples(case), MOST_SAMPLES)
    sizes = [max((x.numel() for x in tree_leaves(sample) if torch.is_tensor(x)), default=0) for sample in samples]
    fitting = [number for number, size in enumerate(sizes) if size in _ELEMENTS]
    return case._replace(sample=random.Random(f"{case.seed}/{case.host}").choice(fitting))


def _examine(case: Case) -> tuple[Case, list[mutator.Mutation]] | str:
    """Draw a sample, and give the case with the mutations that it reaches, or say why it is not right code."""
    family, case = FAMILIES[case.family], _draw_sample(case)
    mutations = mutator.reached_mutations(partial(family.answer, case, widened=False), family.mutated)
    if not mutations and family.mutated == ("/torch/_decomp/",):
        return "subjects that torch._decomp has no part in"
    family.answer(case, of_reference=True, widened=False)
    if not family.is_known_right and difference(family.answer(case), family.answer(case, of_reference=True)) > SAME:
        return "subjects that differ from their reference in float64"
    return case, mutations


_originals: dict[Case, list[torch.Tensor]] = {}


def _measure(mutant: Case) -> float:
    family, host = FAMILIES[mutant.family], mutant._replace(mutation=None)
    if host not in _originals:
        _originals.clear()
        _originals[host] = family.answer(host)
    size = difference(family.answer(mutant), _originals[host])
    if really_differs(size, mutant.torch_dtype):
        family.answer(mutant, widened=False)  # which may raise
    return size


def _plant(case: Case, mutations: list[mutator.Mutation], child: _Child, corpus: Corpus) -> None:
    wanted = FAMILIES[case.family].mutants
    drawn = mutator.shuffled(mutations, random.Random(f"{case.seed}/{case.host}/faults"))
    for mutation in itertools.islice(drawn, _TRIES * wanted):
        mutant = case._replace(mutation=mutation)
        size = child.attempt(_measure, mutant)
        if size is None:
            corpus.left_out["mutants that raise"] += 1
        elif not really_differs(size, case.torch_dtype):
            corpus.left_out["mutants with the same answer" if size <= SAME else "mutants within one step"] += 1
        else:
            corpus.mutants[mutant] = size
            if not (wanted := wanted - 1):
                return


def generate(seed: int, only: list[str], size: float) -> Corpus:
    """Draw a share of the subjects, each in float32 and in one dtype of 16 bits.

    A case depends only on the seed and its name, so that `only` can repeat it.
    """
    torch.set_num_threads(1)
    mutator.index_functions()
    corpus, child = Corpus(), _Child()
    for name, family in FAMILIES.items():
        for subject in family.subjects():
            generator = random.Random(f"{seed}/{name}/{subject}")
            if generator.random() >= size and family.is_thinned:
                continue
            for dtype in ["float32", generator.choice(["float16", "bfloat16"])][: 1 + family.has_16_bits]:
                case = Case(name, subject, dtype, seed)
                if not any(fnmatch.fnmatchcase(case.host, f"{pattern}*") for pattern in only):
                    continue
                examined = child.attempt(_examine, case) or "subjects with no sample that runs"
                if isinstance(examined, str):
                    corpus.left_out[examined] += 1
                else:
                    corpus.right.append(examined[0])
                    _plant(*examined, child, corpus)
    child.pool.shutdown()

    # Many ops share a helper, and one fault in that is to count once for each dtype.
    distinct = {(mutant.mutation, mutant.dtype): mutant for mutant in corpus.mutants}
    corpus.left_out["mutants that repeat another"] = len(corpus.mutants) - len(distinct)
    corpus.mutants = {mutant: corpus.mutants[mutant] for mutant in distinct.values()}
    return corpus
