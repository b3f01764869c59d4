"""Starting this host's workers, alone or as one of a launch, and planning against what they find."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runner.config.resolve import Job
from runner.config.schema import Benchmark, Config, Timeout
from runner.errors import ConfigError, exit_code_of
from runner.execute.agreement import Fingerprint, fingerprint, version_disagreement
from runner.execute.fleet import Fleet, first_env
from runner.execute.launchers import Launched, detect_launch
from runner.execute.local import LocalHost
from runner.pipeline.ending import Finished
from runner.plan.case import Case
from runner.plan.planner import plan_job
from runner.protocol import Machine
from runner.redaction import redact_text
from runner.report.progress import notice
from runner.results.environment import allowed_variables, git_state


@contextlib.contextmanager
def local_host(configs: Sequence[Config] = ()) -> Iterator[LocalHost]:
    with contextlib.closing(LocalHost()) as local:
        local.warm(next((first_env(bench) for config in configs for bench in config.bench.values()), {}))
        yield local


def probe_machine() -> Machine:
    with local_host() as local:
        return Fleet(local).survey(Benchmark())[0]


def follow_if_launched(configs: Sequence[Config] | None) -> Finished | None:
    """On every launched process but the first, serve until the run is over. None is for a config not known here."""
    launched = detect_launch(os.environ)
    if launched is None or launched.index == 0:
        return None
    from runner.execute.follower import follow

    timeout = configs[0].timeout if configs else Timeout()
    with local_host(configs or ()) as local:
        return Finished(
            None, follow(launched, local, fingerprint(configs) if configs else Fingerprint(), timeout.init_s)
        )


def _lead(
    launched: Launched, local: LocalHost, configs: Sequence[Config], work: Callable[[Fleet], Finished]
) -> Finished:
    from runner.execute.leader import Leader
    from runner.execute.link import lost_after_s

    leader = Leader(launched, local, configs[0].timeout.init_s, lost_after_s(configs[0].timeout.op_s))
    try:
        leader.gather(fingerprint(configs))
        finished = work(Fleet(local, leader))
    except BaseException as error:
        leader.close(exit_code_of(error), redact_text(str(error)) or "the first host was interrupted")
        raise
    leader.close(finished.exit_code, None)
    return finished


def with_fleet(configs: Sequence[Config], work: Callable[[Fleet], Finished]) -> Finished:
    """Do `work` on the first host of a launch, or on the only one."""
    if followed := follow_if_launched(configs):
        return followed
    with local_host(configs) as local:
        launched = detect_launch(os.environ)
        return _lead(launched, local, configs, work) if launched else work(Fleet(local))


def plan_jobs(fleet: Fleet, jobs: Sequence[Job], to_run: bool = True) -> list[list[Case]]:
    """Each job's cases. Whatever is wrong with any of them is raised here, before the first is measured."""
    collecting = gc.isenabled()
    gc.disable()  # cases hold no cycles, and the collector would walk all of them again and again
    try:
        plans = [plan_job(job, fleet.survey, fleet.inspect, os.environ) for job in jobs]
    finally:
        if collecting:
            gc.enable()
        fleet.end_planning()
    if problem := version_disagreement(fleet.machines):
        raise ConfigError(problem)
    if not any(plans):
        raise ConfigError("`where` leaves no case to measure")
    notices = [text for job in jobs for text in job.notices]
    for machine in fleet.machines:
        if machine.gpu_problem and to_run and any(case.skip == machine.gpu_problem for plan in plans for case in plan):
            raise ConfigError(f"{machine.gpu_problem}. To measure the CPU instead, pass device=cpu")
        notices += filter(None, [machine.gpu_problem])
    for job, cases in zip(jobs, plans, strict=True):
        empty = job.config.bench.keys() - {case.bench for case in cases}
        notices += [f"`where` leaves {name} no case" for name in sorted(empty) if len(jobs) == 1]
        compiles = any(case.benchmark.kind == "cuda" and not (to_run and case.skip) for case in cases)
        if compiles and "nvrtc" in fleet.machines[0].missing:
            notices.append(f"could not check the CUDA sources: {fleet.machines[0].missing['nvrtc']}")
        if any(case.benchmark.counters and not case.on_gpu for case in cases):
            notices.append("counters need a GPU, so they are left out on the CPU")
    for text in dict.fromkeys(notices):
        notice(f"note: {text}")
    return plans


def describe_environment(machines: Sequence[Machine], job: Job) -> dict[str, Any]:
    first = machines[0]
    hosts = {machine.host: machine for machine in machines}
    devices = [
        {"host": host, "device": "cpu", "name": machine.cpu, "cores": machine.cores} for host, machine in hosts.items()
    ]
    devices += [
        {"host": machine.host, "device": f"cuda:{gpu.index}", **gpu.model_dump(exclude={"index"})}
        for machine in machines
        for gpu in machine.gpus
    ]
    variables = {**os.environ, **{name: value for name, value in job.config.env.items() if isinstance(value, str)}}
    return {
        "host": first.host,
        **({"hosts": list(hosts)} if len(hosts) > 1 else {}),
        "cpu": first.cpu,
        "cores": first.cores,
        "versions": first.versions,
        "devices": devices,
        "variables": allowed_variables(
            {name: variables[name] for name in variables if job.config.env.get(name, "") is not None}
        ),
        **git_state(job.home),
    }
