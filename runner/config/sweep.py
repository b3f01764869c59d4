"""From a command's arguments to its jobs, every one validated before any runs."""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config.compose import Composer
from runner.config.hydra_compat import Hooks, unused_keys
from runner.config.job import Job, resolve
from runner.config.overrides import MAX_JOBS, Override, read_choices, read_value, split_word
from runner.config.points import point_files
from runner.config.precedence import outranked
from runner.config.profile_mode import apply_profile_mode
from runner.config.request import Request
from runner.config.validate import refuse
from runner.errors import ConfigError
from runner.redaction import redact, redact_argument, redact_variables
from runner.units import Scalar, parse_value


def _as_axis(override: Override) -> tuple[str, Scalar | None]:
    """A swept override as its cases show it. A variable has its own name, as it does where it is a list."""
    key, value = override.key, override.value if isinstance(override.value, Scalar | None) else override.text
    if key[0] == "axes" and isinstance(value, str) and value.startswith("'"):
        value = str(parse_value(value).value)
    if override.is_verbatim:
        value = redact_variables({key[-1]: value})[key[-1]]
    return key[1] if key[0] in ("axes", "env") and len(key) == 2 else override.name, redact(value)


class Jobs:
    """The jobs of one command. Files are read once, so a sweep runs from what they held at its start."""

    def __init__(self, request: Request) -> None:
        file = Path(request.file).expanduser().resolve() if request.file else None
        folders = tuple(Path(folder).expanduser().resolve() for folder in request.config_dirs)
        if request.data is not None:
            if file:
                raise ConfigError("a request has a file or data, not both")
            file = Path.cwd() / "runner.bench"  # it is never read, but paths are relative to it
        self.composer = Composer(file, folders, request.data)
        given = [split_word(word) for word in request.overrides]
        given = [self.composer.classify(override, given) for override in given]
        self._refuse_repeats(given, request.multirun)
        self.given = given
        # Hydra's own node does not depend on which of several swept files is chosen.
        self.choices_of_files = [
            self._choices(override, request.multirun)[0]
            for override in given
            if override.is_hydras or override.is_group
        ]
        self.hydra: DictConfig = self.composer.compose(self.choices_of_files).config
        self.multirun = request.multirun or "MULTIRUN" in str(self.hydra.hydra.mode)
        for override in given:
            # Hydra would ignore it, and a login node would be measured in place of the cluster.
            if override.name in ("hydra/launcher", "hydra/sweeper") and override.text != "basic" and not self.multirun:
                raise ConfigError(f"argument {override.word} needs -m")
        self._trials = itertools.count()

    @cached_property
    def hooks(self) -> Hooks | None:
        return Hooks(self.hydra, self.multirun) if self.hydra.hydra.callbacks else None

    @staticmethod
    def _refuse_repeats(overrides: list[Override], multirun: bool) -> None:
        """Hydra would quietly keep the last. That suits a script's defaults, but not half of a sweep."""
        seen: dict[tuple[str, ...], Override] = {}
        for override in overrides:
            earlier = seen.get(override.key)
            if multirun and earlier and earlier.text != override.text and ("," in earlier.text or earlier.is_function):
                raise ConfigError(f"{override.word} would cancel the sweep {earlier.word}. Give {override.name} once")
            seen[override.key] = override

    def _choices(self, override: Override, multirun: bool) -> list[Override]:
        if multirun:
            return read_choices(override, self.composer.options)
        if override.is_function and not override.is_verbatim and not override.is_hydras:
            raise ConfigError(f"argument {override.word} is a sweep, which needs -m")
        return [read_value(override)]

    @property
    def adaptive(self) -> bool:
        return self.multirun and not self.hydra.hydra.sweeper._target_.endswith(".BasicSweeper")

    @property
    def remote(self) -> bool:
        return self.multirun and not self.hydra.hydra.launcher._target_.endswith(".BasicLauncher")

    def overrides(self) -> list[Override]:
        """The command line's, over the sweep that a file declares."""
        params: Any = self.hydra.hydra.sweeper.get("params") if self.multirun else None
        declared: Any = OmegaConf.to_container(params) if params else {}
        words = [f"{name}={_as_typed(value)}" for name, value in declared.items()]
        from_file = [self.composer.classify(split_word(word), self.given) for word in words]
        last = {override.key: override for override in (*from_file, *self.given)}
        return list(last.values())

    def job(self, overrides: list[Override], swept: list[Override], number: int) -> tuple[Job, dict[str, str]]:
        data, origins, idle = self.composer.data(overrides, number)
        hydras = {override.name: override.text for override in overrides if override.is_hydras}
        idle += unused_keys(origins, hydras, self.multirun)
        config, unused, losses = resolve(data, origins, overrides)
        losses += outranked(overrides, self.given, config)
        config, notices = apply_profile_mode(config)
        varied = {name: value for name, value in map(_as_axis, swept) if name not in unused}
        home = self.composer.file.parent if self.composer.file else Path.cwd()
        typed = tuple(redact_argument(f"~{o.name}" if o.delete else f"{o.name}={o.text}") for o in overrides)
        files = tuple(point_files(data["bench"], ("bench",), origins))
        return Job(config, varied, origins, (*idle, *losses, *notices), home, typed, point_files=files), unused

    def _searched(self) -> list[Override]:
        return [
            override
            for override in self.overrides()
            if not override.is_hydras and (override.is_function or len(self._choices(override, True)) > 1)
        ]

    def search_space(self) -> list[str]:
        """For an adaptive sweeper: the overrides that it is to choose values for."""
        if not (searched := self._searched()):
            raise ConfigError("the sweeper has nothing to choose. Give it a sweep such as block=choice(64,128,256)")
        return [f"{override.name}={override.text}" for override in searched]

    def trial(self, words: list[str] | None) -> Job:
        """The job with a sweeper's choices; None gives one with the first value of each, to validate the rest by."""
        searched = self._searched()
        if words is None:
            self.search_space()
            firsts = [re.search(r"interval\(\s*([^,\s]+)", override.text) for override in searched]
            chosen = [
                read_value(replace(override, text=first[1])) if first else self._choices(override, True)[0]
                for override, first in zip(searched, firsts, strict=True)
            ]
        else:
            chosen = [read_value(self.composer.classify(split_word(word), self.given)) for word in words]
        fixed = [read_value(override) for override in self.overrides() if override not in searched]
        job, unused = self.job([*fixed, *chosen], chosen, 0 if words is None else next(self._trials))
        refuse(unused.values())
        return job

    def expand(self) -> list[Job]:
        choices = [self._choices(override, self.multirun) for override in self.overrides()]
        if (count := math.prod(map(len, choices))) > MAX_JOBS:
            raise ConfigError(f"the sweep has {count:,} jobs; the limit is {MAX_JOBS:,}")
        made = [
            self.job(
                list(chosen), [override for override, of in zip(chosen, choices, strict=True) if len(of) > 1], number
            )
            for number, chosen in enumerate(itertools.product(*choices))
        ]
        # An axis is unknown only if no job has it: `-m bench=barrier,all_reduce size=1MiB` is fine.
        refuse(problem for name, problem in made[0][1].items() if all(name in unused for _, unused in made))
        distinct: dict[str, Job] = {}
        for job, unused in made:
            distinct.setdefault(_identity(job, unused), job)
        return list(distinct.values())


def _identity(job: Job, unused_axes: Collection[str]) -> str:
    """Jobs that differ only in an axis that they do not use are one job."""
    without: Any = {"axes": set(unused_axes)}
    benches: Any = {"__all__": {**without, "variants": {"__all__": without}}}
    return job.config.model_dump_json(exclude={**without, "bench": benches}) + repr(job.swept)


def _as_typed(value: Any) -> str:
    """A sweep written as a YAML list is one over its items."""
    items = value if isinstance(value, list) else [value]
    return ",".join(
        "null" if item is None else str(item).lower() if isinstance(item, bool) else str(item) for item in items
    )
