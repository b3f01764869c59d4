"""Composing a job's config: Hydra chooses the files, merge.py lays them and the arguments, and `${...}` follows."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from runner.config.origins import Node, Origin, Origins
from runner.config.overrides import GROUPS, ROOT_KEYS, Override, defines_benchmarks, read_choices
from runner.config.scalars import KeyPath
from runner.errors import ConfigError, suggest

_DEFAULT_SUITE = "smoke"
# Hydra's mappings that take any key, for which its own grammar wants `++`.
_OPEN_MAPPINGS = ("hydra.sweeper.params.", "hydra.launcher.additional_parameters.", "hydra.job.env_set.")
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
        idle = helpers - set(re.findall(r"\$\{[\s.]*([\w-]+)", repr(config.value)))
        notices = [
            f"argument {override.word} has no effect, since no ${{{override.key[0]}}} refers to it. "
            "Anchors are copied earlier"
            for override in values
            if override.key[0] in idle
        ]
        with resolving(hydra_compat.for_job(composition.hydra, number)):
            return Origins(composition.files, interpolate(config, helpers, self._resolver_cache)), notices

    def _hydra_words(self, overrides: list[Override]) -> list[str]:
        """The overrides of Hydra's own keys and of the group `profile`, in Hydra's grammar."""
        words = []
        for override in overrides:
            if instead := hydra_compat.INSTEAD.get(override.name):
                raise ConfigError(f"{override.name} is not used here. Name the folder with {instead}")
            if override.is_hydras:
                words.append(_in_hydras_grammar(override))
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
                words.append(f"~{group}")
                continue
            word = f"{group}={json.dumps(options if len(options) > 1 else options[0])}"
            try:
                self._load(defaults, [*words, word])
            except _NotInDefaults:
                word = f"+{word}"
            words.append(word)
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
                raise self._explain(error) from None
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

    def _explain(self, error: Exception) -> ConfigError:
        cause = str(error) or str(error.__cause__)
        cause = cause.partition("Config search path:")[0].strip().replace(FILE, str(self.file))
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
    is_helper = parts[0].startswith("x-") or (parts[0] in helpers and len(parts) > 1)
    return replace(override, path=parts) if is_helper else override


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
        return f"~{name}"
    if name.startswith("hydra.job.env_set.") and re.fullmatch(r"[^'\"\\]*", text):
        text = f"'{text}'"  # a variable's value is text, where Hydra would read 1.10 as a number
    prefix = "++" if "/" not in name and name.startswith(_OPEN_MAPPINGS) else ""
    return f"{prefix}{name}={text}"
