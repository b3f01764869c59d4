"""What a command line plans, as data that names no place and no day."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import runner
from runner import api
from runner.config.folders import BUILT_IN
from runner.config.stored import dump_config
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.plan.planner import plan_job
from tests.planning import machine

REFUSED = "refused"


class _Asked(Exception):
    pass


def lay_out(inputs, place):
    """A copy of the inputs in which each page of the manual has the examples beside its own files."""
    shutil.copytree(inputs, place, dirs_exist_ok=True)
    for page in (place / "manual").iterdir():
        (page / "examples").symlink_to(place / "examples")
    return place.resolve()


def _requests(line):
    """One, or one for each side of `ab`."""

    def stop(*arguments, **_):
        raise _Asked(*(each for each in arguments if isinstance(each, api.Request)))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Asked) as asked:
        for name in ("run", "plan", "ab"):
            patch.setattr(api, name, stop)
        runner.run(*shlex.split(line))
    return asked.value.args


def _jobs(request):
    source = Jobs(request)
    return [source.trial(None)] if source.adaptive else source.expand()


def _cases(job, gpus):
    try:
        cases = plan_job(job, lambda _: [machine(gpus)], lambda _: None, {})
    except ConfigError:
        return REFUSED
    return [[case.name, case.axes, [slot.device for slot in case.slots], case.skip] for case in cases]


def planned(line, folder, inputs):
    """The jobs of `kernrig LINE` in a folder of the inputs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(inputs / folder)
        try:
            jobs = [job for request in _requests(line) for job in _jobs(request)]
        except ConfigError:
            return REFUSED
        text = json.dumps(
            [
                {
                    "config": dump_config(job.config),
                    "swept": job.swept,
                    "no_gpu": _cases(job, 0),
                    "two_gpus": _cases(job, 2),
                }
                for job in jobs
            ]
        )
    text = text.replace(str(inputs), "<inputs>").replace(str(Path(BUILT_IN).resolve()), "<built-in>")
    return json.loads(re.sub(r'"night": "\d{4}-\d\d-\d\d"', '"night": "<today>"', text))
