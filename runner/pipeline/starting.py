"""Who runs a command's jobs: these workers, a Hydra launcher, or an optimising sweeper."""

from runner.config.jobs import Jobs
from runner.config.resolve import Job
from runner.execute.fleet import Fleet
from runner.pipeline.ending import Finished
from runner.pipeline.running import run_here, vet
from runner.pipeline.survey import plan_jobs, with_fleet
from runner.plan.case import Case


def plan_only(jobs: list[Job]) -> list[Case]:
    cases: list[Case] = []

    def work(fleet: Fleet) -> Finished:
        cases.extend(case for plan in plan_jobs(fleet, jobs, to_run=False) for case in plan)
        return Finished(None, 0)

    vet(jobs, here=False)
    with_fleet([job.config for job in jobs], work)
    return cases


def start(source: Jobs, jobs: list[Job] | None, command: list[str]) -> Finished:
    """`jobs` is None where a sweeper will choose them."""
    if jobs is None:
        from runner.pipeline.tuning import tune

        return tune(source, command)
    vet(jobs, here=not source.remote)
    if source.remote:
        from runner.pipeline.submitting import run_elsewhere

        return run_elsewhere(source, jobs, command)
    return run_here(jobs, source.multirun, command)
