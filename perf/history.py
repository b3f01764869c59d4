"""How often `history` finds a step in simulated runs, and how often it names one that is not there.

    python -m perf.history [--series 4000] [--seed N] [--libraries]

--libraries also tries ruptures, asv and apache-otava, which must be installed.
"""

import argparse
import secrets
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from runner.stats.changepoints import fit_steps
from tests.stats.histories import FEW_RUNS, FIFTY_RUNS, Model, simulate

Detector = Callable[[np.ndarray], list[int]]  # from times to the first run after each change

_MODELS = {
    "8 to 20 runs": FEW_RUNS,
    "  each outlier 1.6 times as slow": FEW_RUNS._replace(outliers=(1.6, 1.6)),
    "  outliers 1.5 to 3 times as slow": FEW_RUNS._replace(outliers=(1.5, 3)),
    "  8 runs": FEW_RUNS._replace(runs=(8, 8)),
    "  a step two runs from an end": FEW_RUNS._replace(margin=2, is_at_margin=True),
    "50 runs": FIFTY_RUNS,
}


def kernrig(times: np.ndarray) -> list[int]:
    return [step.start for step in fit_steps(times, 0.03).changes]


def libraries() -> Iterator[tuple[str, Detector]]:
    """Each library with the best of the settings that were tried for 8 to 20 runs."""
    import ruptures
    from asv.step_detect import detect_steps
    from otava.analysis import compute_change_points

    def pelt(times: np.ndarray, is_scaled: bool) -> list[int]:
        noise = 1.4826 * np.median(np.abs(np.diff(np.log(times)))) / np.sqrt(2)
        return ruptures.Pelt("l1", min_size=3, jump=1).fit(np.log(times)).predict(6 * noise if is_scaled else 0.8)[:-1]

    def otava(times: np.ndarray) -> list[int]:
        return [point.index for point in compute_change_points(list(np.log(times) + 5), max_pvalue=0.001)[0]]

    yield "ruptures, a fixed penalty", partial(pelt, is_scaled=False)
    yield "ruptures, a penalty by the noise", partial(pelt, is_scaled=True)
    yield "asv", lambda times: [step[0] for step in detect_steps(list(times))[1:]]
    yield "Otava", otava


def rates(detect: Detector, model: Model, series: int, seed: int) -> str:
    generator = np.random.default_rng(seed)
    false = sum(bool(detect(simulate(generator, model._replace(step=1))[0])) for _ in range(series))
    stepped = [(detect(times), start) for times, start in (simulate(generator, model) for _ in range(series))]
    named = sum(bool(starts) for starts, _ in stepped)
    placed = sum(any(abs(start - true) <= 1 for start in starts) for starts, true in stepped)
    return f"false {false / series:.1%}, found {named / series:.1%}, within one run {placed / series:.1%}"


def losses(series: int, seed: int) -> str:
    """Count the changes that one more run, which is no outlier, takes away, and the doublings that get no word."""
    generator = np.random.default_rng(seed)
    named = lost = silent = 0
    for _ in range(series):
        times, _ = simulate(generator, FEW_RUNS._replace(runs=(7, 19)))
        fit = fit_steps(times, 0.03)
        silent += not (fit.changes or fit.possible)
        if fit.changes:
            named += 1
            lost += not kernrig(np.append(times, FEW_RUNS.step * np.exp(generator.normal(0, FEW_RUNS.noise))))
    return f"{lost} of {named} changes lost with one more run; {silent} of {series} doublings not even called possible"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--series", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--libraries", action="store_true")
    options = parser.parse_args()
    print(f"seed {options.seed}")
    for name, model in _MODELS.items():
        print(f"{name}: {rates(kernrig, model, options.series, options.seed)}", flush=True)
    print(losses(options.series, options.seed))
    for name, detect in libraries() if options.libraries else ():
        for model in (FEW_RUNS, FIFTY_RUNS):
            print(f"{name}, up to {model.runs[1]} runs: {rates(detect, model, options.series // 10, options.seed)}")


if __name__ == "__main__":
    main()
