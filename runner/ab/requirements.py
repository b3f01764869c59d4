"""Taking out of a job the requirements that a comparison cannot judge.

Of the others, a measurement is held to those whose figures it has. Some, such as the host's memory, are measured only
in a side's try-out.
"""

from dataclasses import replace

from runner.config.benchmark import Benchmark
from runner.config.conditions import needing_no_baseline
from runner.config.job import Job, with_benchmarks


def without_unmeasured_speedups(job: Job) -> Job:
    """Leave out what is required of the speed-up where a side has only one variant, and give a notice of each."""
    benchmarks, notices = dict(job.config.bench), list(job.notices)
    for name, benchmark in job.config.bench.items():
        if len(benchmark.variants) == 1:
            ((label, variant),) = benchmark.variants.items()
            kept = needing_no_baseline(variant)
            variants = {label: variant.model_copy(update={"require": kept})}
            benchmarks[name] = benchmark.model_copy(update={"require": kept, "variants": variants})
            notices += [
                f"{name}: {requirement.that} is not required here, since a side with one variant has no speed-up"
                for requirement in variant.require
                if requirement not in kept
            ]
    return replace(job, config=job.config.model_copy(update={"bench": benchmarks}), notices=tuple(notices))


def without_requirements(job: Job) -> Job:
    """Leave out every requirement."""

    def unbound(benchmark: Benchmark) -> Benchmark:
        return benchmark.model_copy(update={"require": []})

    return with_benchmarks(job, unbound)
