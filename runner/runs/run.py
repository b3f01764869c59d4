"""A run or a sweep from start to end, and the other commands that need only its first steps or its last."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from runner.config.job import Job
from runner.config.schema import Mlflow
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.importers.imported import Imported
from runner.plan.case import Case
from runner.redaction import redact_variables
from runner.runs.finished import Finished, Listener
from runner.runs.hosts import open_hosts, serve_unless_first
from runner.runs.preflight import check_jobs, check_memory_gate, describe_job, plan_jobs
from runner.runs.scheduler import Scheduler, attempts_for
from runner.runs.session import Session


def run_sweep(sweep: Jobs, command_line: Sequence[str], listener: Listener) -> Finished:
    """Run a command: compose its jobs, plan their cases, measure and store them, and publish the results.

    Under torchrun or srun, only rank 0 does this.
    """
    jobs = sweep.expand()
    check_jobs(jobs)
    check_memory_gate(jobs, listener)
    if served := serve_unless_first([job.config for job in jobs]):
        return served

    with Session.for_jobs(jobs, command_line, listener) as session, session.run_callbacks(sweep.hooks, jobs[0]):
        from runner.runs.leaders import measure_leaders  # its NumPy would hold up the message about a bad config

        plans = plan_jobs(session.fleet, jobs, listener)
        attempts = [attempts_for(cases, job.config.rounds) for job, cases in zip(jobs, plans, strict=True)]
        writers = session.create_folder(jobs, is_sweep=sweep.multirun)

        with session.measuring():
            listener.expect(sum(map(len, attempts)))
            for number, job in enumerate(jobs):
                if len(jobs) > 1:
                    listener.notice(describe_job(number, job))
                scheduler = Scheduler(session, job, writers[number], plans[number])
                with session.job_callbacks(job, writers[number]):
                    scheduler.run(attempts[number], then=measure_leaders)
                if scheduler.stopped:
                    break

        return session.publish()


def list_cases(jobs: Sequence[Job], listener: Listener) -> list[Case]:
    """List the cases of the jobs, and measure none. The list is empty on a host that only served rank 0."""
    check_jobs(jobs, needs_tools=False)
    configs = [job.config for job in jobs]
    try:
        if serve_unless_first(configs):
            return []
        with open_hosts(configs) as hosts:
            plans = plan_jobs(hosts.fleet, jobs, listener, to_run=False)
    finally:
        listener.idle()
    return [case for cases in plans for case in cases]


def store_imported(
    imported: Imported,
    labels: Mapping[str, Mapping[str, str]],
    mlflow: Mlflow,
    output_dir: Path,
    command_line: Sequence[str],
    listener: Listener,
) -> Finished:
    """Store and publish the results that another tool measured. `labels` has the user's `tags` and `env`."""
    logged = imported.environment["variables"]
    given = redact_variables(labels.get("env", {}))
    for name in logged.keys() & given.keys():
        if logged[name].lower() != given[name].lower():
            raise ConfigError(f"env.{name} is {given[name]}, but the log has {logged[name]}")
    environment = imported.environment | {"variables": {**logged, **given}}
    config = dict(labels)
    if mlflow.model_fields_set:
        config["mlflow"] = mlflow.model_dump()

    with Session(listener, mlflow, output_dir, command_line=command_line) as session:
        for text in imported.notices:
            listener.notice(f"note: {text}")
        writer = session.create_imported_run(config=config, environment=environment)
        with session.measuring(is_resumable=False):
            for result in imported.results:
                writer.append(result)
            writer.update(status="failed" if any(result.failed for result in imported.results) else "finished")
        return session.publish()
