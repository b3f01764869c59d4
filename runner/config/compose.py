"""Composing a job's config: Hydra chooses the files, merge.py lays them and the arguments, and `${...}` follows."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config import hydra_compat
from runner.config.benchmark import built_in_specs
from runner.config.fields import as_list
from runner.config.folders import BUILT_IN, FILE, PRIMARY, ROOT, Folders, profile_mode
from runner.config.hydra_internals import Loader, resolving
from runner.config.interpolation import interpolate
from runner.config.loader import Document
from runner.config.merge import merge, merge_arguments, merge_files
from runner.config.origins import Node, Origin, Origins, dotted
from runner.config.overrides import GROUPS, ROOT_KEYS, Override, defines_benchmarks, entries_of, read_choices
from runner.config.parts import wholes_named
from runner.config.scalars import KeyPath
from runner.errors import ConfigError, suggest
from runner.redaction import redact_argument

_DEFAULT_SUITE = "smoke"
# Hydra's mappings that take any key, for which its own grammar wants `++`.
_OPEN_MAPPINGS = ("hydra.sweeper.params.", "hydra.launcher.additional_parameters.", "hydra.job.env_set.")
# A reference, also as the argument of a resolver such as oc.select: its dots, its key, and a `$` if that goes on.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?!env)[\w.]+:[\s'\"\\]*)?(\.*)([\w-][\w.\[\]-]*)(?=(\$?))")
_PLUGIN_EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna"}


class _NotInDefaults(ConfigError):
    """Hydra was asked to override a group that no `defaults` list names."""


@dataclass(frozen=True)
class Composition:
    """One choice of files, merged."""

    hydra: DictConfig  # as Hydra made it, for its `hydra` node
    config: Node  # the rest, uninterpolated
    files: tuple[tuple[KeyPath, Document], ...]  # in the order of merging, each with the key it was put under
    defaults: list[str]
    words: list[str]  # the overrides that Hydra was given

    @property
    def bench_names(self) -> list[str]:
        return [name for name, _ in self.config.items("bench")]


class Composer:
    """Composes the jobs of one command. Jobs that choose the same files share one composition."""

    def __init__(
        self, file: Path | None = None, config_dirs: tuple[Path, ...] = (), data: Mapping[str, Any] | None = None
    ) -> None:
        """Take the command's file and folders. `data` stands for what `file` holds."""
        for folder in config_dirs:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder} is not a folder")
        self.file = file
        self.source = Folders([*reversed(config_dirs), *([file.parent] if file else []), BUILT_IN], file, data)
        self.loader = Loader(self.source, self._note_file)
        self._layers: list[tuple[KeyPath, Node]] = []  # of the composition that Hydra is making
        self._compositions: dict[tuple[str, ...], Composition] = {}
        self._not_in_defaults: set[tuple[str, ...]] = set()  # Hydra takes as long to refuse as to compose
        self._resolver_cache: dict[str, Any] = {}

    def options(self, group: str) -> list[str]:
        """What `GROUP=glob(...)` chooses among. A file's own benchmarks stand in for the built-in ones."""
        own = self._load([FILE], []).bench_names if group == "bench" and self.file else []
        return own or self.loader.get_group_options(group)

    def classify(self, override: Override, others: list[Override]) -> Override:
        """Mark an override as a choice of a config file, if it is one. A benchmark's axis of that name stays one."""
        name = override.name
        if "@" in name and not override.is_hydras:
            raise ConfigError(f"argument {override.word}: GROUP@PACKAGE works only in a file's `defaults` list")
        if name in ROOT_KEYS and (override.delete or override.text == "null"):
            return override
        if name in GROUPS or override.is_hydras or override.text.startswith("{") or not self.source.has_group(name):
            return override
        if name in ROOT_KEYS and name != "measure":  # device=cpu beside a folder called device
            return replace(override, in_folder=self.source.is_config(f"{name}/{override.text}"))
        first_choices = [read_choices(other, self.options)[0] for other in others if other.name in GROUPS]
        try:
            composition = self.compose(first_choices)
        except ConfigError:  # as when the file says that this group must be chosen
            return replace(override, in_folder=True)
        is_built_in = name == "variant" or any(name in spec.keys_among(()) for spec in built_in_specs())
        is_axis = is_built_in or _has_axis(composition.config.value_at("bench"), name)
        return replace(override, in_folder=name in composition.hydra.hydra.runtime.choices or not is_axis)

    def compose(self, overrides: list[Override]) -> Composition:
        """Merge the files that these overrides choose."""
        chosen = {override.name: override for override in overrides if override.is_group}
        words = self._hydra_words(overrides)

        def names(group: str) -> list[str]:
            return [str(name) for name in as_list(chosen[group].value)] if group in chosen else []

        def paths(group: str, names: list[str]) -> list[str]:
            return [self.source.require(group, name, f"argument {chosen[group].word}") for name in names]

        def load(defaults: list[str]) -> Composition:
            return self._load(defaults, self._with_group_words(defaults, words, overrides))

        benches = names("bench")
        defaults = [*paths("suite", names("suite")), *([FILE] if self.file else [])]
        present = load(defaults).bench_names
        is_chosen = benches or (not self.file and {"bench", "suite"} & chosen.keys())
        if not present and not is_chosen and not defines_benchmarks(overrides):  # settings alone, or nothing at all
            defaults.insert(0, f"suite/{_DEFAULT_SUITE}")
        for name in benches:
            if name not in present and not self.source.is_config(f"bench/{name}"):
                hint = suggest(name, [*present, *self.loader.get_group_options("bench")], "`kernrig list` shows them.")
                raise ConfigError(f"argument {chosen['bench'].word}: there is no benchmark named '{name}'. {hint}")
        added = [name for name in benches if name not in present]
        composition = load([*paths("bench", added), *defaults])
        if len(added) == len(benches):
            return composition
        # `bench=` names benchmarks that the file or suite already has, so it selects among them.
        kept = composition.config["bench"].without(*(name for name in present if name not in benches))
        # The whole of a part stays as a null, which `part_of` may name.
        wholes = {name for name in wholes_named(kept.value) if name in present and name not in benches}
        kept = kept.with_parts({name: Node(None, kept.origin) for name in wholes})
        return replace(composition, config=composition.config.with_parts({"bench": kept}))

    def job_config(self, overrides: list[Override], number: int) -> tuple[Origins, list[str]]:
        """Job `number`'s config, with the arguments merged in and `${...}` resolved, and notices of idle arguments."""
        composition = self.compose(overrides)
        config = _with_helpers_at_the_top(composition)
        helpers = _helper_keys(config, composition)
        values = [_placed(override, helpers) for override in overrides if not (override.is_group or override.is_hydras)]
        if variables := hydra_compat.variables_of(composition.hydra):
            config = merge(Node({"env": variables}), config)
        config = merge_arguments(config, values)

        helpers |= {key for key in config.value if key.startswith("x-")}
        references = _references(config)
        notices = [*_hidden_files(composition, helpers, references), *_idle_arguments(values, helpers, references)]
        with resolving(hydra_compat.for_job(composition.hydra, number)):
            return Origins(composition.files, interpolate(config, helpers, self._resolver_cache)), notices

    def _hydra_words(self, overrides: list[Override]) -> list[str]:
        """The overrides of Hydra's own keys and of the group `profile`, in Hydra's grammar."""
        words: list[str] = []
        for override in overrides:
            if instead := hydra_compat.INSTEAD.get(override.name):
                raise ConfigError(f"{override.name} is not used here. Name the folder with {instead}")
            if override.is_hydras:
                is_open = f"{override.name}." in _OPEN_MAPPINGS
                words += map(_in_hydras_grammar, entries_of(override) if is_open else [override])
            elif override.is_group and override.name == "profile":
                mode = "none" if override.value is None else profile_mode(override.value)
                self.source.require("profile", mode, f"argument {override.word}")
                words.append(f"profile={mode}")
        return words

    def _with_group_words(self, defaults: list[str], words: list[str], overrides: list[Override]) -> list[str]:
        """Add Hydra's words for the user's own groups. As everywhere here, none needs a `+`."""
        words = list(words)
        choices = [override for override in overrides if override.in_folder]
        choices.sort(key=lambda override: override.name == "measure")  # last, so that it beats an experiment's
        for override in choices:
            group, options = override.name, [str(option) for option in as_list(override.value)]
            for option in options:
                self.source.require(group, option, f"argument {override.word}")
            if not options:
                words.append(f"~{group}={override.text}" if override.delete and override.text else f"~{group}")
                continue
            word = f"{group}={json.dumps(options if len(options) > 1 else options[0])}"
            if (key := (*defaults, *words, word)) not in self._not_in_defaults:
                try:
                    self._load(defaults, [*words, word])
                except _NotInDefaults:
                    self._not_in_defaults.add(key)
            words.append(f"+{word}" if key in self._not_in_defaults else word)
        return words

    def _load(self, defaults: list[str], words: list[str]) -> Composition:
        key = (*defaults, *words)
        if key not in self._compositions:
            self.source.defaults, self._layers = defaults, []
            try:
                hydra = self.loader.load_configuration(PRIMARY, words, RunMode.RUN)
            except RecursionError:
                raise ConfigError("the `defaults` lists include each other without end") from None
            except (HydraException, ValueError) as error:
                raise self._explain(error, words) from None
            config = merge_files(self._layers).without("hydra")
            files = tuple((package, layer.origin.file) for package, layer in self._layers if layer.origin.file)
            self._compositions[key] = Composition(hydra, config, files, list(defaults), words)
        return self._compositions[key]

    def _note_file(self, name: str, package: str, loaded: DictConfig) -> None:
        """Keep a file that Hydra has just loaded as the next layer."""
        key = tuple(filter(None, package.split(".")))
        if document := self.source.document(name):
            origin = Origin(key, document, is_default=name == ROOT)
            self._layers.append((key, Node(self.source.contents(name, document), origin)))
        elif name != PRIMARY and key[:1] != ("hydra",):  # from a plugin's search path or Hydra's ConfigStore
            self._layers.append(((), Node(OmegaConf.to_container(loaded))))

    def _explain(self, error: Exception, words: list[str]) -> ConfigError:
        cause = str(error) or str(error.__cause__)
        cause = cause.partition("Config search path:")[0].strip().replace(FILE, str(self.file))
        for word in words:  # Hydra quotes them, with or without their signs
            cause = cause.replace(word.lstrip("+~"), redact_argument(word).lstrip("+~"))
        if "No match in the defaults list" in cause:  # Hydra has no class for it
            return _NotInDefaults(cause)
        for marker, extra in _PLUGIN_EXTRAS.items():
            if marker in cause:
                return ConfigError(f"{cause}\nIf it is not installed, install kernrig with its `{extra}` extra.")
        return ConfigError(cause)


def _with_helpers_at_the_top(composition: Composition) -> Node:
    """The config with a bare benchmark's `x-` keys back at the top. They went under its name with the rest."""
    config = composition.config
    for package, document in composition.files:
        if len(package) != 2 or package[0] != "bench" or not (bench := config.get(*package)) or not bench.is_mapping:
            continue
        names = [name for name in document.data if name.startswith("x-")]
        benches = config["bench"].with_parts({str(package[1]): bench.without(*names)})
        moved = {name: part for name, part in bench.pick(names).items() if name not in config}
        config = config.with_parts({"bench": benches, **moved})
    return config


def _helper_keys(config: Node, composition: Composition) -> set[str]:
    """The top-level keys that only hold values for `${...}`: those that start with x-, and the user's groups."""
    groups = {package[0] for package, _ in composition.files if package} - set(ROOT_KEYS)
    if [name for name, _ in config.items("runtime")] == ["python"]:
        groups.discard("runtime")
    return {key for key in config.value if key.startswith("x-") or key in groups}


def _placed(override: Override, helpers: set[str]) -> Override:
    """Point an override at the helper key that it names. Any other name that is no root key is an axis."""
    parts = tuple(override.name.split("."))
    sets_a_part = len(parts) > 1 or override.text.startswith("{")
    is_helper = parts[0].startswith("x-") or (parts[0] in helpers and sets_a_part)
    return replace(override, path=parts) if is_helper else override


class _Reference(NamedTuple):
    """The key that a `${...}` names, as far as it is written out."""

    key: tuple[str, ...]
    is_relative: bool

    def may_read(self, key: KeyPath) -> bool:
        """Whether it may name this key, a mapping round it, or a part of it."""
        starts = range(len(key)) if self.is_relative else [0]
        return any(all(own == str(name) for own, name in zip(self.key, key[start:], strict=False)) for start in starts)


def _references(config: Node) -> list[_Reference]:
    references = []
    for dots, path, goes_on in _REFERENCE.findall(repr(config.value)):
        names = re.findall(r"[\w-]+", path)
        if goes_on and not path.endswith((".", "[")):  # as in ${card.peak_${dtype}}
            names.pop()
        references.append(_Reference(tuple(names), bool(dots)))
    return references


def _idle_arguments(overrides: list[Override], helpers: set[str], references: list[_Reference]) -> Iterator[str]:
    """A notice for each argument that sets a helper key which no `${...}` reads."""
    for override in overrides:
        if override.key[0] not in helpers:
            continue
        keys = [key for key, _ in Node(override.value).leaves(override.key)]
        idle = [key for key in keys if not any(reference.may_read(key) for reference in references)]
        if idle:
            effect = "has no effect" if idle == keys else "has no effect in part"
            anchors = ". Anchors are copied earlier" if override.key[0].startswith("x-") else ""
            yield f"argument {override.word} {effect}, since no ${{{dotted(idle[0])}}} refers to it{anchors}"


def _hidden_files(composition: Composition, helpers: set[str], references: list[_Reference]) -> Iterator[str]:
    """A notice for each file whose root keys went under a group's name, where nothing reads them.

    One that holds benchmarks is refused, since others would be measured in their place.
    """
    for package, document in composition.files:
        if not package or package[0] not in helpers:
            continue
        keys = [(*package, name) for name in document.data if name in ROOT_KEYS]
        hidden = [key[-1] for key in keys if not any(reference.may_read(key) for reference in references)]
        if not hidden:
            continue
        name = "bench" if "bench" in hidden else hidden[0]
        entry = "/".join([*map(str, package), document.path.stem])
        problem = (
            f"{Origin(file=document).at(name).place}: `{name}` has no effect, since the keys of a file in a subfolder "
            f"go under `{dotted(package)}`. Write {entry}@_global_ in `defaults`, or start the file with "
            "`# @package _global_`"
        )
        if name == "bench":
            raise ConfigError(problem)
        yield problem


def _has_axis(data: Any, name: str) -> bool:
    """Whether any benchmark or variant in unvalidated data has an axis of this name."""
    if not isinstance(data, dict):
        return False
    places = [data.get("axes"), data.get("env"), *as_list(data.get("points"))]
    if any(isinstance(place, dict) and name in place for place in places):
        return True
    return any(_has_axis(inner, name) for inner in data.values())


def _in_hydras_grammar(override: Override) -> str:
    name, text = override.name, override.text
    if override.delete:
        return f"~{name}={text}" if text else f"~{name}"
    if name.startswith("hydra.job.env_set.") and re.fullmatch(r"[^'\"\\]*", text):
        text = f"'{text}'"  # a variable's value is text, where Hydra would read 1.10 as a number
    may_be_new = name.startswith(_OPEN_MAPPINGS) or override.word.startswith("+")
    prefix = "++" if may_be_new and "/" not in name else ""
    return f"{prefix}{name}={text}"
