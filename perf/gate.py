"""How often `kernrig ab` passes a threefold slowdown in a random project, and how often it refuses a harmless twin."""

import argparse
import json
import shlex
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from scipy.stats import binomtest

from tests.projects.parts import CHOICES
from tests.projects.project import Project
from tests.projects.proof import work_ratio
from tests.projects.trials import Trial, parts_of, run_batch

BATCH = 10  # seeds that share an environment and a fork server


def rebuild(seed: int, is_twin: bool, folder: Path) -> None:
    project = Project(parts_of(seed, is_twin), folder.resolve())

    def show(is_changed: bool) -> str:
        place, words = project.command(is_changed)
        command = shlex.join([str(project.environment.python), "-P", "-m", "runner", *words])
        return f"cd {shlex.quote(str(place))} && {command}"

    project.start()
    if project.parts.earlier_run:
        print(f"# A trial also runs this before the change, and that is left out here: {show(False)}")
    project.change()
    print(f"# {project.parts.chosen()}\n# Side B does {work_ratio(project)} times the work of side A.\n{show(True)}")


def measure(seeds: list[int], processes: int, results: Path) -> list[Trial]:
    trials: list[Trial] = []
    lock = threading.Lock()

    def run(batch: list[int]) -> None:
        with tempfile.TemporaryDirectory(prefix="gate-") as folder:
            for trial in run_batch(batch, Path(folder).resolve()):
                with lock, results.open("a") as file:
                    trials.append(trial)
                    print(json.dumps(asdict(trial)), file=file)
                    name = f"{trial.seed}{' twin' * trial.is_twin}"
                    print(f"{name}: {trial.verdict}{', WRONG' * (not trial.is_right)}", file=sys.stderr)

    results.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(run, [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]))
    return trials


def rate(count: int, total: int) -> str:
    if not total:
        return "0 of 0"
    low, high = binomtest(count, total).proportion_ci()
    return f"{count} of {total}, {count / total:.1%} (95% interval {low:.1%} to {high:.1%})"


def tell_by_part(trials: list[Trial]) -> None:
    counts: Counter[tuple[str, object, str]] = Counter()
    for trial in trials:
        if trial.is_twin:
            columns = ["twins"] + ["refused"] * (not trial.is_right)
        else:
            columns = ["projects", trial.verdict if trial.is_right else "missed"]
        counts.update((name, value, column) for name, value in trial.parts.chosen().items() for column in columns)
    columns = ["projects", "slower", "failed", "missed", "twins", "refused"]
    print(f"{'part':32}" + "".join(f"{column:>10}" for column in columns))
    for name, values in CHOICES.items():
        for value in dict.fromkeys(value for value in values if value is not None):
            print(f"{f'{name}={value}':32}" + "".join(f"{counts[name, value, column]:10}" for column in columns))


def tell(trials: list[Trial]) -> None:
    slow, twins = ([trial for trial in trials if trial.is_twin == is_twin] for is_twin in (False, True))
    # Other inputs are a reason to fail, so only the rest could have been measured.
    measurable = [trial for trial in slow if trial.parts.can_be_measured and trial.parts.site != "rows"]
    misses, refusals = ([trial for trial in group if not trial.is_right] for group in (slow, twins))
    needless = [trial for trial in measurable if trial.verdict == "failed"]
    tell_by_part(trials)
    for title, group in (("Missed", misses), ("Refused", refusals), ("Failed, though measurable", needless)):
        for trial in group:
            print(f"\n{title}: {trial}")
    print(f"\nVerdicts of slowdowns: {dict(Counter(trial.verdict for trial in slow))}")
    print(f"Verdicts of twins: {dict(Counter(trial.verdict for trial in twins))}")
    print(f"Slowdowns missed: {rate(len(misses), len(slow))}")
    print(f"  of which with exit code 0: {sum(trial.exit_code == 0 for trial in misses)}")
    print(f"Harmless changes refused: {rate(len(refusals), len(twins))}")
    print(f"Slowdowns `failed`, though they had the build that they needed: {rate(len(needless), len(measurable))}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first project's; the others have the next ones")
    parser.add_argument("--projects", type=int, default=300)
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="gate these seeds in place of a range")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--results", type=Path, default=Path("outputs/gate.jsonl"), help="each trial is appended")
    parser.add_argument("--report", action="store_true", help="run nothing, and report these seeds' latest results")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="make --seed's project, and print its command")
    parser.add_argument("--twin", action="store_true", help="with --write, make its twin")
    options = parser.parse_args()
    if options.twin and not options.write:
        parser.error("--twin needs --write")
    if options.write:
        rebuild(options.seed, options.twin, options.write)
        return 0
    seeds = options.only or list(range(options.seed, options.seed + options.projects))
    if options.report:
        stored = [Trial(**json.loads(line)) for line in options.results.read_text().splitlines()]
        trials = list({(trial.seed, trial.is_twin): trial for trial in stored if trial.seed in seeds}.values())
    else:
        start = time.monotonic()
        trials = measure(seeds, options.processes, options.results)
        print(f"{len(trials)} trials in {time.monotonic() - start:.0f} s")
    tell(sorted(trials, key=lambda trial: trial.seed))
    return int(len(trials) < 2 * len(seeds) or not all(trial.is_right for trial in trials))


if __name__ == "__main__":
    sys.exit(main())
