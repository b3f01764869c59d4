"""Hydra composes the files; overrides and interpolation follow.

Hydra's view of config folders, through our own YAML reader.
"""

import copy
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
from runner.config.benchmark import built_in_specs, specs_for
from runner.config.fields import as_list
from runner.config.folders import BUILT_IN, FILE, PRIMARY, Folders, profile_mode
from runner.config.hydra_internals import Loader
from runner.config.interpolation import interpolate
from runner.config.loader import Document, KeyPath, like
from runner.config.origins import Origins
from runner.config.overrides import (
    GROUPS,
    ROOT_KEYS,
    Override,
    apply,
    for_variants,
    read_choices,
)
from runner.errors import ConfigError, suggest

DEFAULT_SUITE = "smoke"


@dataclass(frozen=True)
class Composition:
    config: DictConfig  # as Hydra made it, with the `hydra` node
    data: dict[str, Any]  # the rest, uninterpolated
    files: tuple[tuple[KeyPath, Document], ...]
    defaults: list[str]
    words: list[str]  # the overrides that Hydra was given


class Composer:
    """Composes the jobs of one command. Jobs that choose the same files share one composition."""

    def __init__(
        self, file: Path | None = None, config_dirs: tuple[Path, ...] = (), data: Mapping[str, Any] | None = None
    ) -> None:
        """`data` stands for what `file` holds."""
        for folder in config_dirs:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder} is not a folder")
        self.file = file
        self.source = Folders([*reversed(config_dirs), *([file.parent] if file else []), BUILT_IN], file, data)
        self.loader = Loader(self.source, self._note_merged)
        self._merged: list[tuple[KeyPath, Document]] = []
        self._cache: dict[tuple[str, ...], Composition] = {}
        self._resolved: dict[str, Any] = {}

    def _note_merged(self, path: str, package: str) -> None:
        """The order of the files is what tells where a value came from."""
        if document := self.source.document(path):
            self._merged.append((tuple(filter(None, package.split("."))), document))

    def options(self, group: str) -> list[str]:
        names = self.loader.get_group_options(group)
        own = list(self._load([FILE], []).data.get("bench") or {}) if group == "bench" and self.file else []
        return own or names

    def classify(self, override: Override, others: list[Override]) -> Override:
        """The override marked as a choice of a config file, if it is one. A benchmark's axis of that name stays one."""
        name = override.name
        if "@" in name and not override.is_hydras:
            raise ConfigError(f"argument {override.word}: GROUP@PACKAGE works only in a file's `defaults` list")
        if name in ROOT_KEYS and (override.delete or override.text == "null"):
            return override
        if name in GROUPS or override.is_hydras or override.text.startswith("{") or not self.source.has_group(name):
            return override
        if name in ROOT_KEYS and name != "measure":  # device=cpu beside a folder called device
            return replace(override, in_folder=self.source.is_config(f"{name}/{override.text}"))
        plain = [read_choices(other, self.options)[0] for other in others if other.name in GROUPS]
        try:
            composition = self.compose(plain)
        except ConfigError:  # as when the file says that this group must be chosen
            return replace(override, in_folder=True)
        is_built_in = name == "variant" or any(name in spec.keys_among(()) for spec in built_in_specs())
        is_axis = is_built_in or _has_axis(composition.data.get("bench"), name)
        return replace(override, in_folder=name in composition.config.hydra.runtime.choices or not is_axis)

    def _choose(self, defaults: list[str], words: list[str], overrides: list[Override]) -> list[str]:
        """Hydra's words for the groups of the user's. As everywhere here, none needs a `+`."""
        words = list(words)
        # `measure` comes last, so that it beats an experiment's.
        for override in sorted((each for each in overrides if each.in_folder), key=lambda each: each.name == "measure"):
            group, options = override.name, [str(option) for option in as_list(override.value)]
            for option in options:
                self.source.require(group, option, f"argument {override.word}")
            if not options:
                words.append(f"~{group}")
                continue
            word = f"{group}={json.dumps(options if len(options) > 1 else options[0])}"
            try:
                self._load(defaults, [*words, word])
            except ConfigError as error:
                if "No match in the defaults list" not in str(error):
                    raise
                word = f"+{word}"
            words.append(word)
        return words

    def _load(self, defaults: list[str], words: list[str]) -> Composition:
        key = (*defaults, *words)
        if key not in self._cache:
            self.source.defaults, self._merged = defaults, []
            try:
                config = self.loader.load_configuration(PRIMARY, words, RunMode.RUN)
            except RecursionError:
                raise ConfigError("the `defaults` lists include each other without end") from None
            except (HydraException, ValueError) as error:
                cause = str(error) or str(error.__cause__)
                cause = cause.partition("Config search path:")[0].strip().replace(FILE, str(self.file))
                raise ConfigError(cause + _plugin_advice(cause)) from None
            data: Any = OmegaConf.to_container(
                OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            )
            self._cache[key] = Composition(config, data, tuple(self._merged), list(defaults), words)
        return self._cache[key]

    def hydra_words(self, overrides: list[Override]) -> list[str]:
        words = []
        for override in overrides:
            if instead := hydra_compat.INSTEAD.get(override.name):
                raise ConfigError(f"{override.name} is not used here. Name the folder with {instead}")
            if override.is_hydras:
                prefix = "++" if "/" not in override.name and _is_open(override.name) else ""
                word = f"{prefix}{override.name}={_for_hydra(override)}"
                words.append(f"~{override.name}" if override.delete else word)
            elif override.is_group and override.name == "profile":
                mode = "none" if override.value is None else profile_mode(override.value)
                self.source.require("profile", mode, f"argument {override.word}")
                words.append(f"profile={mode}")
        return words

    def compose(self, overrides: list[Override]) -> Composition:
        chosen = {override.name: override for override in overrides if override.is_group}
        words = self.hydra_words(overrides)

        def paths(group: str, names: list[str]) -> list[str]:
            return [self.source.require(group, name, f"argument {chosen[group].word}") for name in names]

        suites, benches = (
            [str(name) for name in as_list(chosen[g].value)] if g in chosen else [] for g in ("suite", "bench")
        )
        defaults = [*paths("suite", suites), *([FILE] if self.file else [])]
        present = self._load(defaults, self._choose(defaults, words, overrides)).data.get("bench") or {}
        is_chosen = benches or (not self.file and {"bench", "suite"} & chosen.keys())
        if not present and not is_chosen and not _defines_benchmarks(overrides):  # settings alone, or nothing at all
            defaults.insert(0, f"suite/{DEFAULT_SUITE}")
        for name in benches:
            if name not in present and not self.source.is_config(f"bench/{name}"):
                hint = suggest(name, [*present, *self.loader.get_group_options("bench")], "`kernrig list` shows them.")
                raise ConfigError(f"argument {chosen['bench'].word}: there is no benchmark named '{name}'. {hint}")
        added = [name for name in benches if name not in present]
        defaults = [*paths("bench", added), *defaults]
        composition = self._load(defaults, self._choose(defaults, words, overrides))
        if len(added) == len(benches):
            return composition
        # `bench=` names benchmarks that the file or suite already has, so it selects among them.
        kept = {
            name: bench for name, bench in composition.data["bench"].items() if name in benches or name not in present
        }
        return replace(composition, data={**composition.data, "bench": kept})

    def _helpers(self, data: dict[str, Any], composition: Composition) -> set[str]:
        """The top-level keys that only hold values for `${...}`: those that start with x-, and the user's groups."""
        for package, document in composition.files:  # a bare benchmark's top level has been put under its name
            if len(package) == 2 and package[0] == "bench" and package[1] in data["bench"]:
                for key in (key for key in document.data if key.startswith("x-")):
                    data.setdefault(key, data["bench"][package[1]].pop(key, None))
        groups = {package[0] for package, _ in composition.files if package} - set(ROOT_KEYS)
        if isinstance(data.get("runtime"), dict) and data["runtime"].keys() == {"python"}:
            groups.discard("runtime")
        return {key for key in data if key.startswith("x-") or key in groups}

    def data(self, overrides: list[Override], number: int) -> tuple[dict[str, Any], Origins, list[str]]:
        """Job `number`'s config as plain data, with the overrides applied and `${...}` resolved. Also gives notices."""
        composition = self.compose(overrides)
        data = copy.deepcopy(composition.data)
        helpers = self._helpers(data, composition)
        values = [_placed(each, helpers) for each in overrides if not each.is_group and not each.is_hydras]
        if variables := hydra_compat.variables_of(composition.config):
            data["env"] = {**variables, **(data.get("env") or {})}
        applied = []
        for override in values:
            benches = data.get("bench")
            if override.key[0] == "bench" and len(override.key) > 2 and override.key[1] not in (benches or {}):
                name = override.key[1]
                if not _defines_benchmarks([other for other in values if other.key[:2] == ("bench", name)]):
                    raise ConfigError(
                        f"argument {override.word}: '{name}' is not selected. {suggest(name, benches or {})}"
                    )
            # What is set for one variant by name beats what is set for its whole benchmark.
            copies = [each for each in for_variants(data, override) if not any(_covers(v, each) for v in values)]
            for each in (override, *copies):
                apply(data, each)
                # A mapping is merged, so the keys that it lacks still come from their files.
                inner: list[KeyPath] = (
                    [(name,) for name in each.value] if isinstance(each.value, dict) and each.value else [()]
                )
                applied += [((*each.key, *name), each.word) for name in inner]
        _hand_down_axes(data, {key for key, _ in applied})
        origins = Origins(composition.files, tuple(applied))
        helpers |= {key for key in data if key.startswith("x-")}
        references = set(re.findall(r"\$\{[\s.]*([\w-]+)", repr(data)))
        notices = [
            f"argument {each.word} has no effect, since no ${{{each.key[0]}}} refers to it. Anchors are copied earlier"
            for each in values
            if each.key[0] in helpers - references
        ]
        with hydra_compat.resolving(hydra_compat.for_job(composition.config, number)):
            return interpolate(data, origins, helpers, self._resolved), origins, notices


def _placed(override: Override, helpers: set[str]) -> Override:
    """Any other name that is no root key is an axis."""
    parts = tuple(override.name.split("."))
    is_helper = parts[0].startswith("x-") or (parts[0] in helpers and len(parts) > 1)
    return replace(override, path=parts) if is_helper else override


def _hand_down_axes(data: dict[str, Any], argued: set[KeyPath]) -> None:
    """`${bench.a.axes.n}` must give the value that `n=5` gives the axis, or the case's name would be false."""
    text, axes = repr(data), data.get("axes")
    for name, value in axes.items() if isinstance(axes, dict) else ():
        if value is None or ("axes", name) not in argued or not re.search(rf"\$\{{[^}}]*\.{re.escape(name)}\b", text):
            continue
        for label, bench in _mappings_in(data.get("bench")).items():
            if {("bench", label, "axes", name), ("bench", label, name)} & argued:
                continue
            is_key = any(name in spec.keys_among(()) for spec in specs_for(bench))
            for layer in (bench, *_mappings_in(bench.get("variants")).values()):
                for place in (layer.get("axes"), layer if is_key else None):
                    if isinstance(place, dict) and name in place:
                        place[name] = like(place[name], value)


def _mappings_in(node: Any) -> dict[str, dict[str, Any]]:
    """The config has not been validated yet."""
    return {name: each for name, each in node.items() if isinstance(each, dict)} if isinstance(node, dict) else {}


def _has_axis(node: Any, name: str) -> bool:
    if not isinstance(node, dict):
        return False
    places = [node.get("axes"), node.get("env"), *as_list(node.get("points"))]
    return any(isinstance(each, dict) and name in each for each in places) or any(
        _has_axis(inner, name) for inner in node.values()
    )


def _covers(override: Override, other: Override) -> bool:
    return len(override.key) > 4 and other.key[: len(override.key)] == override.key


def _defines_benchmarks(overrides: list[Override]) -> bool:
    """Whether the command line has whole benchmarks of its own, and speaks of no others."""
    named, defined = set(), set()
    for override in (each for each in overrides if each.key[0] == "bench" and not each.is_group):
        tree: Any = override.value
        for part in reversed(override.key[1:]):
            tree = {part: tree}
        for name, keys in tree.items() if isinstance(tree, dict) else ():
            named.add(name)
            if isinstance(keys, dict) and "kind" in keys:
                defined.add(name)
    return bool(defined) and named == defined


def _for_hydra(override: Override) -> str:
    """A variable's value is text, where Hydra would read 1.10 as a number."""
    is_bare = override.name.startswith("hydra.job.env_set.") and re.fullmatch(r"[^'\"\\]*", override.text)
    return f"'{override.text}'" if is_bare else override.text


def _is_open(name: str) -> bool:
    return name.startswith(("hydra.sweeper.params.", "hydra.launcher.additional_parameters.", "hydra.job.env_set."))


def _plugin_advice(cause: str) -> str:
    for marker, extra in (("hydra/launcher/submitit", "slurm"), ("hydra/sweeper/optuna", "optuna")):
        if marker in cause:
            return f"\nIf it is not installed, install kernrig with its `{extra}` extra."
    return ""
