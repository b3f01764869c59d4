"""From a command's arguments to its jobs, every one validated before any runs."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from runner.config.compose import Composer
from runner.config.hydra_compat import Hooks, command_wide_keys, unused_keys
from runner.config.job import Job, resolve
from runner.config.overrides import MAX_JOBS, Override, read_choices, read_value, split_word
from runner.config.points import point_files
from runner.config.profile_mode import apply_profile_mode
from runner.config.request import Request
from runner.config.validate import refuse
from runner.errors import ConfigError
from runner.redaction import redact, redact_argument, redact_variables
from runner.textfiles import expand_home
from runner.units import Scalar, parse_value


@dataclass
class _Sweep:
    """One list of overrides to take every combination of, for the choices of files that declare just that."""

    overrides: list[Override]  # the command line's, over those that the files declare
    choices_of_files: list[list[Override]]


class _Made(NamedTuple):
    job: Job
    unused_axes: dict[str, str]  # a message for each of the root's axes that none of its benchmarks has


class Jobs:
    """The jobs of one command. Files are read once, so a sweep runs from what they held at its start."""

    def __init__(self, request: Request) -> None:
        file = expand_home(request.file).resolve() if request.file else None
        folders = tuple(expand_home(folder).resolve() for folder in request.config_dirs)
        if request.data is not None:
            if file:
                raise ConfigError("a request has a file or data, not both")
            file = Path.cwd() / "runner.bench"  # it is never read, but paths are relative to it
        self.composer = Composer(file, folders, request.data)
        self._request = Request(file, config_dirs=folders, data=request.data)
        typed = [replace(split_word(word), position=index) for index, word in enumerate(request.overrides)]
        typed = [self.composer.classify(override, typed) for override in typed]
        self._given = _without_repeats(typed, request.multirun)
        self._trials = itertools.count()

        self.multirun = request.multirun
        if not self.multirun:
            files = [self._choices(override)[0] for override in self._given if _is_for_hydra(override)]
            self.multirun = "MULTIRUN" in str(self.composer.compose(files).hydra.hydra.mode)
        for override in typed:
            # Hydra would ignore it, and a login node would be measured in place of the cluster.
            if override.name in ("hydra/launcher", "hydra/sweeper") and override.text != "basic" and not self.multirun:
                raise ConfigError(f"argument {override.word} needs -m")
        self._sweeps = self._find_sweeps()
        self.first_files = self._sweeps[0].choices_of_files[0]  # the overrides that choose the first job's files
        self.hydra: DictConfig = self.composer.compose(self.first_files).hydra
        self._refuse_disagreement()

    @cached_property
    def hooks(self) -> Hooks | None:
        return Hooks(self.hydra, self.multirun) if self.hydra.hydra.callbacks else None

    @property
    def adaptive(self) -> bool:
        """Whether a sweeper such as Optuna chooses each job from the results of those before it."""
        return self.multirun and not self.hydra.hydra.sweeper._target_.endswith(".BasicSweeper")

    @property
    def remote(self) -> bool:
        """Whether a launcher such as submitit runs the jobs."""
        return self.multirun and not self.hydra.hydra.launcher._target_.endswith(".BasicLauncher")

    def expand(self) -> list[Job]:
        """Every job of a plain sweep, or the one job of a command that is none."""
        combinations = list(itertools.islice(self._combinations(), MAX_JOBS + 1))
        if len(combinations) > MAX_JOBS:
            raise ConfigError(f"a sweep can have at most {MAX_JOBS:,} jobs")
        made = [self._make(chosen, swept, number) for number, (chosen, swept) in enumerate(combinations)]
        refuse(_unknown_axes(made, [chosen for chosen, _ in combinations]))
        distinct: dict[str, Job] = {}
        for job, unused_axes in made:
            distinct.setdefault(_identity(job, unused_axes), job)
        return list(distinct.values())

    def search_space(self) -> list[str]:
        """The overrides that an adaptive sweeper is to choose values for."""
        if not (searched := self._searched()):
            raise ConfigError("the sweeper has nothing to choose. Give it a sweep such as block=choice(64,128,256)")
        return [f"{override.name}={override.text}" for override in searched]

    def trial(self, words: list[str] | None) -> Job:
        """The job with a sweeper's choices. None gives one with the first value of each, to validate the rest by."""
        searched = self._searched()
        if words is None:
            self.search_space()
            chosen = [self._first_choice(override) for override in searched]
        else:
            positions = {override.name: override.position for override in searched}
            chosen = [read_value(self.composer.classify(split_word(word), self._given)) for word in words]
            chosen = [replace(override, position=positions.get(override.name, -1)) for override in chosen]
        fixed = [read_value(override) for override in self._sweeps[0].overrides if override not in searched]
        job, unused_axes = self._make([*fixed, *chosen], chosen, 0 if words is None else next(self._trials))
        refuse(unused_axes.values())
        return job

    def _choices(self, override: Override) -> list[Override]:
        """The override once for each of its values. Without -m it has one."""
        if self.multirun:
            return read_choices(override, self.composer.options)
        if override.is_function and not override.is_verbatim and not override.is_hydras:
            raise ConfigError(f"argument {override.word} is a sweep, which needs -m")
        return [read_value(override)]

    def _first_choice(self, override: Override) -> Override:
        if interval := re.search(r"interval\(\s*([^,\s]+)", override.text):
            return read_value(replace(override, text=interval[1]))
        return self._choices(override)[0]

    def _searched(self) -> list[Override]:
        return [
            override
            for override in self._sweeps[0].overrides
            if not override.is_hydras and (override.is_function or len(self._choices(override)) > 1)
        ]

    def _overrides_with(self, files: list[Override]) -> list[Override]:
        """The command line's overrides over the sweep that these files declare, in the order of a job's name."""
        params: Any = self.composer.compose(files).hydra.hydra.sweeper.get("params") if self.multirun else None
        written: Any = OmegaConf.to_container(params) if params else {}
        declared = {}
        for position, (name, value) in enumerate(written.items(), -len(written)):
            override = self.composer.classify(split_word(f"{name}={_as_typed(value)}"), self._given)
            declared[override.key] = replace(override, position=position)
        keys = list(dict.fromkeys([*declared, *(override.key for override in self._given)]))
        for override in self._given:
            declared.pop(override.key, None)
        return sorted([*declared.values(), *self._given], key=lambda override: keys.index(override.key))

    def _with_declared_files(self, files: list[Override]) -> Iterator[tuple[list[Override], list[Override]]]:
        """Each full choice of files that starts with these, and its overrides. A file's sweep may choose more files."""
        overrides = self._overrides_with(files)
        chosen = {override.key for override in files}
        group = next((override for override in overrides if override.is_group and override.key not in chosen), None)
        if group is None:
            yield files, overrides
            return
        keys = [override.key for override in overrides]
        followed = [override for override in overrides if override.is_group and override.key in {*chosen, group.key}]
        for choice in self._choices(group):
            # The order of the groups is the order of their files, so it must be the one that a job has.
            more = sorted([*files, choice], key=lambda override: keys.index(override.key))
            words = _words(self._overrides_with(more))
            if changed := next((override for override in followed if override.as_word not in words), None):
                raise ConfigError(
                    f"{choice.as_word} changes the sweep {changed.word} that chooses its files. "
                    f"Give {changed.name} on the command line"
                )
            yield from self._with_declared_files(more)

    def _find_sweeps(self) -> list[_Sweep]:
        """Compose each choice of files, since each may declare a sweep of its own. Most commands have one sweep."""
        choices = [self._choices(override) for override in self._given if _is_for_hydra(override)]
        _refuse_too_many(choices)
        sweeps: list[_Sweep] = []
        for given in itertools.product(*choices):
            for files, overrides in self._with_declared_files(list(given)):
                if not sweeps or _words(sweeps[-1].overrides) != _words(overrides):
                    sweeps.append(_Sweep(overrides, []))
                sweeps[-1].choices_of_files.append(files)
        return sweeps

    def _refuse_disagreement(self) -> None:
        """Refuse swept files that differ in what a command has only one of."""
        first = command_wide_keys(self.hydra)
        for sweep in self._sweeps:
            for files in sweep.choices_of_files:
                own = command_wide_keys(self.composer.compose(files).hydra)
                differing = [key for key in first if own[key] != first[key]]
                if self.adaptive and sweep is not self._sweeps[0]:
                    differing.append("hydra.sweeper.params")
                if differing:
                    one, other = _difference(self.first_files, files), _difference(files, self.first_files)
                    raise ConfigError(
                        f"{one} and {other} differ in {differing[0]}, but all jobs of this sweep must share it. "
                        "Run them as separate commands"
                    )

    def _combinations(self) -> Iterator[tuple[list[Override], list[Override]]]:
        """The overrides of each job, and those of them that are swept."""
        for sweep in self._sweeps:
            choices = [self._choices(override) for override in sweep.overrides]
            _refuse_too_many(choices)
            own_files = {_group_words(files) for files in sweep.choices_of_files}
            for chosen in map(list, itertools.product(*choices)):
                if _group_words(chosen) in own_files:
                    yield chosen, [choice for choice, among in zip(chosen, choices, strict=True) if len(among) > 1]

    def _make(self, overrides: list[Override], swept: list[Override], number: int) -> _Made:
        marked = [replace(override, names_cases=override in swept) for override in overrides]
        origins, idle = self.composer.job_config(marked, number)
        hydras = {override.name: override.text for override in overrides if override.is_hydras}
        idle += unused_keys(origins, hydras, self.multirun)
        resolved = resolve(origins)
        config, of_profile_mode = apply_profile_mode(resolved.config)
        job = Job(
            config,
            swept={name: value for name, value in map(_as_axis, swept) if name not in resolved.unused_axes},
            origins=resolved.origins,
            notices=(*idle, *resolved.notices, *of_profile_mode),
            home=self.composer.file.parent if self.composer.file else Path.cwd(),
            overrides=tuple(redact_argument(override.as_word) for override in overrides),
            point_files=tuple(point_files(origins.config.value["bench"], ("bench",), origins)),
            request=replace(self._request, overrides=[override.as_word for override in overrides]),
        )
        return _Made(job, resolved.unused_axes)


def _is_for_hydra(override: Override) -> bool:
    return override.is_hydras or override.is_group


def _words(overrides: list[Override]) -> list[str]:
    return [override.as_word for override in overrides]


def _group_words(overrides: list[Override]) -> frozenset[str]:
    return frozenset(override.as_word for override in overrides if override.is_group)


def _difference(files: list[Override], others: list[Override]) -> str:
    return " ".join(sorted(_group_words(files) - _group_words(others)))


def _without_repeats(overrides: list[Override], multirun: bool) -> list[Override]:
    """Keep the last choice of each group, and each sweep once. Values all stay, since they are merged in order.

    Hydra would let a later value cancel a sweep. That suits a script's defaults, but not half of a sweep.
    """
    kept: list[Override] = []
    for override in overrides:
        earlier = next((other for other in reversed(kept) if other.key == override.key), None)
        if earlier and multirun and earlier.is_sweep and earlier.text != override.text:
            raise ConfigError(f"{override.word} would cancel the sweep {earlier.word}. Give {override.name} once")
        is_same_sweep = earlier and earlier.is_sweep and earlier.text == override.text
        if earlier and (is_same_sweep or (_is_for_hydra(earlier) and _is_for_hydra(override))):
            kept[kept.index(earlier)] = override
        else:
            kept.append(override)
    return kept


def _refuse_too_many(choices: list[list[Override]]) -> None:
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise ConfigError(f"the sweep has {count:,} jobs; the limit is {MAX_JOBS:,}")


def _unknown_axes(made: list[_Made], overrides: list[list[Override]]) -> Iterator[str]:
    """The problem with each axis that no job uses which is given it. `-m bench=barrier,reduce size=1MiB` is fine."""
    keys = [{override.key for override in own} for own in overrides]
    problems: dict[str, str] = {}
    for _, unused_axes in made:
        for name, problem in unused_axes.items():
            problems.setdefault(name, problem)
    for name, problem in problems.items():
        given_it = [job for job, own in zip(made, keys, strict=True) if ("axes", name) in own]
        if all(name in job.unused_axes for job in given_it or made):
            yield problem


def _as_axis(override: Override) -> tuple[str, Scalar | None]:
    """A swept override as its cases show it. A variable has its own name, as it does where it is a list."""
    key = override.key
    value = override.value if isinstance(override.value, Scalar | None) else override.text
    if isinstance(value, str):
        value = str(parse_value(value).value if key[0] == "axes" and value.startswith("'") else value)
    if override.is_verbatim:
        value = redact_variables({key[-1]: value})[key[-1]]
    name = key[1] if key[0] in ("axes", "env") and len(key) == 2 else override.name
    return name, redact(value)


def _identity(job: Job, unused_axes: Collection[str]) -> str:
    """What tells jobs apart. Those that differ only in an axis that they do not use are one job."""
    without: Any = {"axes": set(unused_axes)}
    benches: Any = {"__all__": {**without, "variants": {"__all__": without}}}
    return job.config.model_dump_json(exclude={**without, "bench": benches}) + repr(job.swept)


def _as_typed(value: Any) -> str:
    """A value under hydra.sweeper.params, as it would be typed. A YAML list is a sweep over its items."""
    if isinstance(value, list):
        return ",".join(str(item) if isinstance(item, list) else _as_typed(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
