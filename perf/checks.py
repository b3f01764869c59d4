"""How many faults the default check catches, and how much right code it refuses, on code that others wrote.

The right code is from torch and transformers, and the faults are planted in it at run time. It needs the extra
`perf`. perf/peers.py has the figures for the corpus that was written for the check.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from perf.outside import ablation, figures, judging
from perf.outside.generator import generate
from tests.support.warm import hosts, warm_host


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="draws the samples, their values and the faults")
    parser.add_argument("--size", type=float, default=1.0, help="the share of torch's subjects that is drawn")
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="how names begin, as in refs/softmax")
    parser.add_argument("--device", default="cpu", help="where kernrig runs them; they are drawn on the CPU")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write the benchmarks there, and run nothing")
    parser.add_argument("--probes", action="store_true", help="then switch each probe off in turn")
    options = parser.parse_args()

    began_s = time.monotonic()
    corpus = generate(options.seed, options.only, options.size)
    cases = [*corpus.right, *corpus.mutants]
    if not cases:
        parser.error("--only and --size leave no case")
    print(f"Drawn in {time.monotonic() - began_s:.0f} s", file=sys.stderr)
    if options.write:
        options.write.mkdir(parents=True, exist_ok=True)
        print(judging.write_config(cases, options.write, options.device))
        return 0
    with tempfile.NamedTemporaryFile() as switch, hosts:
        prelude = f"import perf.outside.ablation as ablation; ablation.obey({switch.name!r})"
        if options.device == "cpu":  # torch's tests start CUDA as they are imported, which no fork survives
            prelude += f"; {judging.IMPORTS}"
        with warm_host(dynamo=True, prelude=prelude):
            run = partial(judging.run, device=options.device)
            results = run(cases)
            took_s = time.monotonic() - began_s
            print(f"Seed {options.seed}, size {options.size:g}, on {options.device}, in {took_s:.0f} s")
            is_met = figures.report(corpus, results)
            if options.probes:
                mutants = {mutant: results[mutant] for mutant in corpus.mutants}
                is_met &= ablation.report(Path(switch.name), options.seed, mutants, run)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
