"""Planning jobs against the machines that the workers find."""

import gc
import itertools
import os
from collections.abc import Sequence
from typing import cast

from runner.config.job import Job
from runner.errors import ConfigError
from runner.launch.fleet import Fleet
from runner.launch.multinode.handshake import version_disagreement
from runner.launch.runtime import Runtime
from runner.plan.case import Case
from runner.plan.kind import kind_of
from runner.plan.planner import plan_job, sources_of
from runner.protocol import Signature, Source
from runner.results.environment import allowed_variables, git_state
from runner.results.records import DeviceInfo, Environment
from runner.results.requirements import may_apply
from runner.runs.finished import Finished, Listener
from runner.runs.hosts import with_fleet


def _build(fleet: Fleet, jobs: Sequence[Job], listener: Listener) -> dict[Source, Signature]:
    built: dict[Source, Signature] = {}
    wanted: dict[Runtime, dict[Source, None]] = {}
    for job in jobs:
        for benchmark, source in sources_of(job, fleet.survey):
            wanted.setdefault(Runtime.of(benchmark), {})[source] = None
    if not wanted:
        return built
    total, counter = sum(map(len, wanted.values())), itertools.count(1)

    def keep(source: Source, signature: Signature) -> None:
        if source not in built or signature.error:
            built[source] = signature
        listener.built(next(counter), total, source.entry)

    listener.built(0, total, None)
    for runtime, sources in wanted.items():
        fleet.build(list(sources), runtime, keep)
    return built


def _idle_requirements(cases: Sequence[Case]) -> list[str]:
    """A notice for each requirement whose `where` leaves it no case."""
    applies: dict[tuple[str, str, str], bool] = {}
    for case in cases:
        for requirement in case.benchmark.require:
            if not applies.get(key := (case.bench, str(requirement.that), str(requirement.where))):
                applies[key] = may_apply(requirement, case.names())
    idle = (key for key, found in applies.items() if not found)
    return [f"{bench}: no case has {where}, so {that} is required of none" for bench, that, where in idle]


def plan_jobs(fleet: Fleet, jobs: Sequence[Job], listener: Listener, to_run: bool = True) -> list[list[Case]]:
    """Each job's cases. Whatever is wrong with any of them is raised here, before the first is measured."""
    for job in jobs:
        fleet.share(job)
    built = _build(fleet, jobs, listener)
    missing = [signature.missing for signature in built.values() if signature.missing]
    usable = {source: signature for source, signature in built.items() if not signature.missing}
    collecting = gc.isenabled()
    gc.disable()  # cases hold no cycles, and the collector would walk all of them again and again
    try:
        plans = [plan_job(job, fleet.survey, usable.get, os.environ) for job in jobs]
    finally:
        if collecting:
            gc.enable()
    if problem := next(filter(None, map(version_disagreement, fleet.surveys)), None):
        raise ConfigError(problem)
    if not any(plans):
        raise ConfigError("`where` leaves no case to measure")
    notices = [text for job in jobs for text in job.notices]
    for machine in (machine for machines in fleet.surveys for machine in machines):
        if machine.gpu_problem and to_run and any(case.skip == machine.gpu_problem for plan in plans for case in plan):
            raise ConfigError(f"{machine.gpu_problem}. To measure the CPU instead, pass device=cpu")
        notices += filter(None, [machine.gpu_problem])
    for job, cases in zip(jobs, plans, strict=True):
        empty = job.config.bench.keys() - {case.bench for case in cases}
        notices += [f"`where` leaves {name} no case" for name in sorted(empty) if len(jobs) == 1]
        notices += [f"{case.bench}: {note.text}" for case in cases for note in case.notes]
        if any(case.benchmark.counters and not case.on_gpu for case in cases):
            notices.append("counters need a GPU, so they are left out on the CPU")
    notices += _idle_requirements([case for plan in plans for case in plan])
    compiled = (case for plan in plans for case in plan if kind_of(case.benchmark).is_compiled(case.benchmark))
    if missing and not (to_run and all(case.skip for case in compiled)):
        notices += [f"could not check the CUDA sources: {reason}" for reason in missing]
    for text in dict.fromkeys(notices):
        listener.notice(f"note: {text}")
    return plans


def plan_only(jobs: Sequence[Job], listener: Listener) -> list[Case]:
    """None of them on a host that only served the first of a launch."""
    cases: list[Case] = []

    def work(fleet: Fleet) -> Finished:
        cases.extend(case for plan in plan_jobs(fleet, jobs, listener, to_run=False) for case in plan)
        return Finished(None, 0)

    try:
        with_fleet([job.config for job in jobs], work)
    finally:
        listener.idle()
    return cases


def describe_environment(fleet: Fleet, job: Job) -> Environment:
    """As the workers of the job's first benchmark see it."""
    machines = fleet.survey(next(iter(job.config.bench.values())))
    first = machines[0]
    hosts = {machine.host: machine for machine in machines}
    devices = [DeviceInfo(host=host, device="cpu", name=each.cpu, cores=each.cores) for host, each in hosts.items()]
    for machine in machines:
        for gpu in machine.gpus:
            facts = cast(DeviceInfo, gpu.model_dump(exclude={"index", "own_index"}))
            devices.append({"host": machine.host, "device": f"cuda:{gpu.index}", **facts})
    variables = {**os.environ, **{name: value for name, value in job.config.env.items() if isinstance(value, str)}}
    environment = Environment(
        host=first.host,
        cpu=first.cpu,
        cores=first.cores,
        versions=first.versions,
        devices=devices,
        variables=allowed_variables(
            {name: variables[name] for name in variables if job.config.env.get(name, "") is not None}
        ),
    )
    if len(hosts) > 1:
        environment["hosts"] = list(hosts)
    return environment | git_state(job.home)
