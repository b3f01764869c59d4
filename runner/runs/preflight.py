"""What comes before the first case: checking jobs, compiling their sources, and planning them for real machines."""

import ast
import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from runner.collector import collector_paused
from runner.config.job import Job, variants_of
from runner.config.patterns import code_files, shared_functions
from runner.config.validate import refuse
from runner.errors import ConfigError
from runner.launch.fleet import Fleet
from runner.launch.multinode.handshake import version_disagreement
from runner.launch.profilers import require_tool
from runner.launch.runtime import Runtime
from runner.plan.case import Case
from runner.plan.discovered import Discoveries, discovery_problems
from runner.plan.kind import kind_of
from runner.plan.planner import plan_first_cases, plan_job, sources_of
from runner.protocol import Signature, Source
from runner.results.environment import allowed_variables, git_state
from runner.results.kernels import remarks_on
from runner.results.records import DeviceInfo, Environment
from runner.results.requirements import may_apply
from runner.runs.finished import Listener
from runner.units import abridged, counted

_MOST_PRECOMPILED = 1000  # cases; each may take seconds


def check_jobs(jobs: Sequence[Job], needs_tools: bool = True) -> None:
    """Refuse what can be refused before any process starts. `needs_tools` is false if they will not run here."""
    if len({(job.config.output_dir, job.config.mlflow) for job in jobs}) > 1:
        raise ConfigError("jobs that run together share one output_dir and one MLflow store, so those cannot differ")
    for job in jobs:
        plan_first_cases(job)
        _refuse_broken_references(job)
        if needs_tools:
            require_tool(job.config.profile)


def _refuse_broken_references(job: Job) -> None:
    """Refuse a file that all candidates need and that does not parse, since each would fail for it."""
    candidates = [one for whole in job.config.bench.values() for one in variants_of(whole).values() if one.candidate]
    paths = {
        path: None
        for candidate in candidates
        for function, _ in shared_functions(candidate)
        if (path := function.rpartition(":")[0]).endswith(".py") and path not in code_files(candidate)
    }
    for path in paths:
        try:
            ast.parse(Path(path).read_bytes(), path)
        except SyntaxError as error:
            raise ConfigError(f"{path}:{error.lineno or 1}: {error.msg}. No candidate can be checked") from None
        except (OSError, ValueError, RecursionError):  # the worker will say what is wrong with it
            continue


def check_memory_gate(jobs: Sequence[Job], listener: Listener) -> None:
    """Refuse the argument fail_on=memory in a command that compares no memory. A file also serves other commands."""
    problem = "only `ab` and `compare` compare memory, so fail_on=memory"
    gates = [job.origins.config.get("fail_on") for job in jobs if "memory" in job.config.fail_on]
    arguments = [origin.argument for gate in gates if gate for origin in gate.history if origin.argument]
    if any("memory" in str(argument.value) for argument in arguments):
        raise ConfigError(f"{problem} could never fail here. For a fixed limit, use `require`")
    if gates:
        listener.notice(f"note: {problem} cannot fail this command")


def plan_jobs(fleet: Fleet, jobs: Sequence[Job], listener: Listener, to_run: bool = True) -> list[list[Case]]:
    """Plan each job's cases. Whatever is wrong with any of them is raised here, before the first is measured."""
    for job in jobs:
        fleet.share(job)
    signatures = _compile_sources(fleet, jobs, listener)
    usable = _usable(signatures)
    discoveries = _discover_cases(fleet, jobs, listener)
    with collector_paused():  # cases hold no cycles, and it would walk all of them again and again
        plans = [
            plan_job(job, fleet.survey, usable.get, os.environ, of_job)
            for job, of_job in zip(jobs, discoveries, strict=True)
        ]
    refuse(discovery_problems(jobs, discoveries))
    cases = [case for plan in plans for case in plan]

    for machines in fleet.surveys:
        if problem := version_disagreement(machines):
            raise ConfigError(problem)
    uncollected = [(case.name, case.discovered.error) for case in cases if case.discovered and case.discovered.error]
    if not to_run or (len(uncollected) == len(cases) and not jobs[0].tree):  # a revision only fails
        refuse(f"{name} cannot be collected: {error}" for name, error in uncollected)
    if not cases:
        raise ConfigError("`where` leaves no case to measure")
    gpu_problems = [machine.gpu_problem for machines in fleet.surveys for machine in machines if machine.gpu_problem]
    for problem in gpu_problems:
        if to_run and any(case.skip == problem for case in cases):
            raise ConfigError(f"{problem}. To measure the CPU instead, pass device=cpu")

    notices = [text for job in jobs for text in job.notices] + gpu_problems
    if not to_run:  # a run compiles these in their first calls, and its results have the remarks
        notices += _precompile(fleet, jobs, plans, listener) + _kernel_notices(cases)
    for job, plan in zip(jobs, plans, strict=True):
        notices += _notices_of_plan(job, plan, is_alone=len(jobs) == 1)
    notices += _idle_requirements(cases)
    missing_tools = [signature.missing for signature in signatures.values() if signature.missing]
    if missing_tools and not (to_run and _skips_all_compiled(cases)):
        notices += [f"could not check the CUDA sources: {reason}" for reason in missing_tools]
    for text in dict.fromkeys(notices):
        listener.notice(f"note: {text}")
    return plans


def describe_job(number: int, job: Job) -> str:
    """The line that announces a job of a sweep."""
    return f"job {number}: {shlex.join(f'{name}={value}' for name, value in job.swept.items())}"


def describe_environment(fleet: Fleet, job: Job) -> Environment:
    """Describe the hosts, devices and variables, as the workers of the job's first benchmark see them."""
    machines = fleet.survey(next(iter(job.config.bench.values())))
    hosts = {machine.host: machine for machine in machines}
    devices = [
        DeviceInfo(host=host, device="cpu", name=machine.cpu, cores=machine.cores) for host, machine in hosts.items()
    ]
    for machine in machines:
        for gpu in machine.gpus:
            facts = cast(DeviceInfo, gpu.model_dump(exclude={"index", "own_index"}))
            devices.append({"host": machine.host, "device": f"cuda:{gpu.index}", **facts})

    variables = dict(os.environ)
    for name, value in job.config.env.items():
        if value is None:
            variables.pop(name, None)
        elif isinstance(value, str):
            variables[name] = value

    first = machines[0]
    environment = Environment(
        host=first.host,
        cpu=first.cpu,
        cores=first.cores,
        versions=first.versions,
        devices=devices,
        variables=allowed_variables(variables),
    )
    if len(hosts) > 1:
        environment["hosts"] = list(hosts)
    return environment | git_state(job.home)


def _compile_sources(fleet: Fleet, jobs: Sequence[Job], listener: Listener) -> dict[Source, Signature]:
    """Compile each source once in each runtime that needs it. An error in any runtime is the source's."""
    signatures: dict[Source, Signature] = {}
    benchmarks = (
        variant for job in jobs for whole in job.config.bench.values() for variant in variants_of(whole).values()
    )
    # What is built can depend on the source's constants, which a first round of builds gives.
    for _ in range(2 if any(benchmark.constant_names() for benchmark in benchmarks) else 1):
        wanted: dict[Runtime, dict[Source, None]] = {}
        for job in jobs:
            for benchmark, source in sources_of(job, fleet.survey, _usable(signatures).get):
                if source not in signatures:
                    wanted.setdefault(Runtime.of(benchmark), {})[source] = None
        if wanted:
            signatures |= _build(fleet, wanted, listener)
    return signatures


def _usable(signatures: dict[Source, Signature]) -> dict[Source, Signature]:
    return {source: signature for source, signature in signatures.items() if not signature.missing}


def _build(fleet: Fleet, wanted: dict[Runtime, dict[Source, None]], listener: Listener) -> dict[Source, Signature]:
    signatures: dict[Source, Signature] = {}
    total = sum(map(len, wanted.values()))
    counter = itertools.count(1)

    def keep(source: Source, signature: Signature) -> None:
        if source not in signatures or signature.error:
            signatures[source] = signature
        listener.built(next(counter), total, source.entry)

    def build(sources: list[Source], runtime: Runtime) -> None:
        """Build some sources. If the compiler crashes or hangs, find the one that it is over."""
        try:
            fleet.build(sources, runtime, keep)
        except ConfigError as error:
            rest = [source for source in sources if source not in signatures]
            for source in rest:
                if len(rest) == 1:
                    keep(source, Signature(error=str(error)))
                else:
                    build([source], runtime)

    with _building(listener, total):
        for runtime, sources in wanted.items():
            build(list(sources), runtime)
    return signatures


@contextmanager
def _building(listener: Listener, total: int) -> Iterator[None]:
    """Tell the listener when builds begin, and when they are over, even if they do not all end."""
    listener.built(0, total, None)
    try:
        yield
    finally:
        listener.idle()


def _precompile(fleet: Fleet, jobs: Sequence[Job], plans: Sequence[Sequence[Case]], listener: Listener) -> list[str]:
    """Give their kernels to the cases whose first call would compile them, and return notices of those that fail."""
    wanted = [
        (number, case)
        for number, plan in enumerate(plans)
        for case in plan
        if kind_of(case.benchmark).precompiler and case.on_gpu
    ]
    if not wanted:
        return []
    notices = []
    if len(wanted) > _MOST_PRECOMPILED:
        notices.append(f"only the first {_MOST_PRECOMPILED:,} of {len(wanted):,} cases were compiled for the plan")
        del wanted[_MOST_PRECOMPILED:]
    alike: dict[object, tuple[Job, list[Case]]] = {}
    for number, case in wanted:
        alike.setdefault((number, id(case.benchmark), *case.env.items()), (jobs[number], []))[1].append(case)
    failed: dict[tuple[str, str], list[str]] = {}
    counter = itertools.count(1)
    with _building(listener, len(wanted)):
        for job, cases in alike.values():
            for case, reply in zip(cases, fleet.precompile(job, cases), strict=True):
                case.kernels = tuple(reply.kernels)
                listener.built(next(counter), len(wanted), case.name)
                if reply.error:
                    failed.setdefault((case.bench, reply.error), []).append(case.name)
    return notices + [f"could not compile {abridged(names, 3)}: {error}" for (_, error), names in failed.items()]


def _kernel_notices(cases: Sequence[Case]) -> list[str]:
    """The remarks on the kernels' local memory. Each is given for the first case of its benchmark that has it."""
    remarked: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}
    for case in cases:
        for remark in remarks_on(case.kernels) if case.kernels else ():
            remarked.setdefault((case.bench, remark.code), (remark.text, {}))[1][case.name] = None
    return [
        f"{next(iter(names))}: {text}"
        + (f" (likewise in {counted(len(names) - 1, 'more case')})" if len(names) > 1 else "")
        for text, names in remarked.values()
    ]


def _discover_cases(fleet: Fleet, jobs: Sequence[Job], listener: Listener) -> list[Discoveries]:
    """Have workers list the cases of each job's benchmarks that have them in their code."""
    discoveries: list[Discoveries] = [
        {
            (bench, variant): fleet.discover(job, benchmark)
            for bench, declared in job.config.bench.items()
            for variant, benchmark in variants_of(declared).items()
            if benchmark.discovers
        }
        for job in jobs
    ]
    notices = [(bench, text) for of_job in discoveries for (bench, _), own in of_job.items() for text in own.notices]
    for bench, text in dict.fromkeys(notices):
        listener.notice(f"note: {bench}: {text}")
    return discoveries


def _notices_of_plan(job: Job, cases: Sequence[Case], is_alone: bool) -> list[str]:
    notices = []
    if is_alone:
        empty = job.config.bench.keys() - {case.bench for case in cases}
        suites = {name for name in empty if job.config.bench[name].discovers}
        notices += [f"no test of {name} is selected" for name in sorted(suites)]
        notices += [f"`where` leaves {name} no case" for name in sorted(empty - suites)]
    notices += [f"{case.bench}: {note.text}" for case in cases for note in case.notes]
    if any(case.benchmark.counters and not case.on_gpu for case in cases):
        notices.append("counters need a GPU, so they are left out on the CPU")
    return notices


def _idle_requirements(cases: Sequence[Case]) -> list[str]:
    """A notice for each requirement whose `where` leaves it no case."""
    applies: dict[tuple[str, str, str], bool] = {}
    for case in cases:
        for requirement in case.benchmark.require:
            key = (case.bench, str(requirement.that), str(requirement.where))
            if not applies.get(key):
                applies[key] = may_apply(requirement, case.names())
    idle = [key for key in applies if not applies[key]]
    return [f"{bench}: no case has {where}, so {that} is required of none" for bench, that, where in idle]


def _skips_all_compiled(cases: Sequence[Case]) -> bool:
    return all(case.skip for case in cases if kind_of(case.benchmark).is_compiled(case.benchmark))
