"""How often a ranking claims a speed-up, where all candidates are the reference: python -m perf.false_winners"""

import argparse
import tempfile
from pathlib import Path

import runner
from perf.candidates import write_problem
from runner.results.ranking import rankings_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=200)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    claims = 0
    with tempfile.TemporaryDirectory() as folder:
        write_problem(Path(folder), options.candidates, answer="x.relu()")
        for seed in range(options.runs):
            finished = runner.run(f"{folder}/star.yaml", f"output_dir={folder}", "mlflow.enabled=false", f"seed={seed}")
            (ranking,) = rankings_of(finished.runs)
            assert ranking.fast_p[0] == 1 and ranking.leaders
            claims += bool(ranking.winner or ranking.fast_p[1])
            first = max(candidate.first_speedup for candidate in ranking.candidates)
            again = ranking.candidates[0].speedup
            print(f"best first figure {first:.2f}x, again {again:.2f}x: {claims} of {seed + 1} claim one", flush=True)


if __name__ == "__main__":
    main()
