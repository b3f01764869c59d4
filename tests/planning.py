"""Planning against machines that are described, not had."""

from pathlib import Path

from runner.config.request import Request
from runner.config.sweep import Jobs
from runner.plan.planner import plan_job
from runner.protocol import GpuInfo, Machine


def machine(gpus=0, host="node", **fields):
    cards = [
        GpuInfo(index=index, name="Card", uuid=f"{host}-{index}", memory_bytes=80 * 2**30, sm_count=132, capability=90)
        for index in range(gpus)
    ]
    return Machine(host=host, cores=8, memory_bytes=64 * 2**30, gpus=cards, **fields)


def jobs(*words, multirun=False, config_dirs=()):
    files = [word for word in words if isinstance(word, Path)]
    overrides = [word for word in words if not isinstance(word, Path)]
    return Jobs(Request(files[0] if files else None, overrides, multirun, config_dirs)).expand()


def config(*words, **options):
    (job,) = jobs(*words, **options)
    return job.config


def plan(*words, on=None, **options):
    machines = on or [machine()]
    return [case for job in jobs(*words, **options) for case in plan_job(job, lambda _: machines, lambda _: None, {})]


def names(*words, **options):
    return [case.name for case in plan(*words, **options)]
