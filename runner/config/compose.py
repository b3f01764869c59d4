"""Hydra composes the files; overrides and interpolation follow."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.fields import as_list
from runner.config.interpolation import interpolate
from runner.config.origins import Origins
from runner.config.overrides import Override, apply
from runner.config.reader import Document, KeyPath
from runner.config.source import BUILT_IN, FILE, PRIMARY, Folders, profile_mode
from runner.errors import ConfigError, suggest

DEFAULT_SUITE = "smoke"
_NOT_HYDRAS_HERE = {
    "hydra.searchpath": "--config-dir",
    "hydra.run.dir": "output_dir=",
    "hydra.sweep.dir": "output_dir=",
}


class _Loader(ConfigLoaderImpl):
    """Notes the files in the order in which they are merged, which is what tells where a value came from."""

    def __init__(self, source: Folders) -> None:
        if version.getbase() != version._get_version("1.3"):
            version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "kernrig")
        super().__init__(create_config_search_path(None))
        self.repository.sources.insert(1, source)
        self.source = source
        self.merged: list[tuple[KeyPath, Document]] = []

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        if document := self.source.document(default.config_path):
            self.merged.append((tuple(filter(None, default.package.split("."))), document))
        return super()._load_single_config(default, repo)


@dataclass(frozen=True)
class Composition:
    config: DictConfig  # as Hydra made it, with the `hydra` node
    data: dict[str, Any]  # the rest, uninterpolated
    files: tuple[tuple[KeyPath, Document], ...]
    defaults: list[str]


class Composer:
    """Composes the jobs of one command. Jobs that choose the same files share one composition."""

    def __init__(self, file: Path | None = None, config_dirs: tuple[Path, ...] = ()) -> None:
        for folder in config_dirs:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder} is not a folder")
        self.file = file
        self.source = Folders([*reversed(config_dirs), *([file.parent] if file else []), BUILT_IN], file)
        self.loader = _Loader(self.source)
        self._cache: dict[tuple[str, ...], Composition] = {}

    def options(self, group: str) -> list[str]:
        names = self.loader.get_group_options(group)
        own = list(self._load([FILE], []).data.get("bench") or {}) if group == "bench" and self.file else []
        return own or names

    def _load(self, defaults: list[str], words: list[str]) -> Composition:
        key = (*defaults, *words)
        if key not in self._cache:
            self.source.defaults, self.loader.merged = defaults, []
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
            self._cache[key] = Composition(config, data, tuple(self.loader.merged), defaults)
        return self._cache[key]

    def hydra_words(self, overrides: list[Override]) -> list[str]:
        words = []
        for override in overrides:
            if instead := _NOT_HYDRAS_HERE.get(override.name):
                raise ConfigError(f"{override.name} is not used here. Name the folder with {instead}")
            if override.is_hydras:
                prefix = "~" if override.delete else "" if "/" in override.name else "++" * _is_open(override.name)
                words.append(f"{prefix}{override.name}" + ("" if override.delete else f"={override.text}"))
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
        if not defaults and not {"bench", "suite"} & chosen.keys():
            defaults = [f"suite/{DEFAULT_SUITE}"]
        present = (self._load(defaults, words).data.get("bench") or {}) if defaults else {}
        if self.file and not present and not benches:
            defaults.insert(0, f"suite/{DEFAULT_SUITE}")  # a file of settings alone
        for name in benches:
            if name not in present and not self.source.is_config(f"bench/{name}"):
                options = [*present, *self.loader.get_group_options("bench")]
                raise ConfigError(
                    f"argument {chosen['bench'].word}: there is no benchmark named '{name}'. {suggest(name, options)}"
                )
        added = [name for name in benches if name not in present]
        composition = self._load([*paths("bench", added), *defaults], words)
        if len(added) == len(benches):
            return composition
        # `bench=` names benchmarks that the file or suite already has, so it selects among them.
        kept = {
            name: bench for name, bench in composition.data["bench"].items() if name in benches or name not in present
        }
        return replace(composition, data={**composition.data, "bench": kept})

    def data(self, overrides: list[Override]) -> tuple[dict[str, Any], Origins]:
        """The composed config as plain data, with the overrides applied and `${...}` resolved."""
        composition = self.compose(overrides)
        data = copy.deepcopy(composition.data)
        values = [override for override in overrides if not override.is_group and not override.is_hydras]
        for override in values:
            benches = data.get("bench")
            if override.key[0] == "bench" and len(override.key) > 2 and override.key[1] not in (benches or {}):
                name = override.key[1]
                if not any(other.key == ("bench", name, "kind") for other in values):
                    raise ConfigError(
                        f"argument {override.word}: '{name}' is not selected. {suggest(name, benches or {})}"
                    )
            apply(data, override)
        origins = Origins(composition.files, tuple((override.key, override.word) for override in values))
        return interpolate(data, origins), origins


def _is_open(name: str) -> bool:
    return name.startswith(("hydra.sweeper.params.", "hydra.launcher.additional_parameters.", "hydra.job.env_set."))


def _plugin_advice(cause: str) -> str:
    for marker, extra in (("hydra/launcher/submitit", "slurm"), ("hydra/sweeper/optuna", "optuna")):
        if marker in cause:
            return f"\nIf it is not installed, install kernrig with its `{extra}` extra."
    return ""
