"""The config folders, as the source from which Hydra reads files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.fields import as_list, word
from runner.config.loader import Document, read_document
from runner.config.origins import dotted
from runner.config.overrides import (
    LITERAL_INTERPOLATION,
)
from runner.errors import ConfigError, suggest

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Names that no user's file can have, so that a FILE called config.yaml replaces nothing.
PRIMARY, ROOT, FILE = "_command_line_", "_root_", "_file_"
_SUFFIXES = (".yaml", ".yml")


def profile_mode(value: object) -> str:
    return {"true": "external", "on": "external", "false": "none", "off": "none"}.get(word(value), word(value))


def _is_bare(data: dict[str, Any]) -> bool:
    return isinstance(data.get("kind"), str) or ("variants" in data and "bench" not in data)


def _protect_code(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {
        key: value.replace("${", LITERAL_INTERPOLATION)
        if key == "code" and isinstance(value, str)
        else _protect_code(value)
        for key, value in data.items()
    }


class Folders(ConfigSource):
    """Several folders as one source, the first winning. A file is read once, so editing it changes no later job."""

    def __init__(self, folders: list[Path], file: Path | None, data: Mapping[str, Any] | None = None) -> None:
        super().__init__("main", f"{self.scheme()}://{', '.join(map(str, folders))}")
        self.defaults: list[str] = []
        self._folders = folders
        self._fixed = {ROOT: BUILT_IN / "config.yaml", **({FILE: file} if file else {})}
        self._documents: dict[str, Document] = {}
        if file and data is not None:
            self._documents[FILE] = Document(file, dict(data), {}, None, "")

    def __deepcopy__(self, _memo: object) -> "Folders":
        return self

    @staticmethod
    def scheme() -> str:
        return "kernrig"

    def available(self) -> bool:
        return True

    def _find(self, name: str) -> Path | None:
        if name in self._fixed:
            return self._fixed[name]
        names = [name] if name.endswith(_SUFFIXES) else [name + suffix for suffix in _SUFFIXES]
        paths = (folder / option for folder in self._folders for option in names if len(option) < 250)
        return next((path for path in paths if path.is_file()), None)

    def document(self, name: str) -> Document | None:
        if name not in self._documents and (path := self._find(name)):
            self._documents[name] = read_document(path)
        return self._documents.get(name)

    def is_config(self, config_path: str) -> bool:
        return config_path == PRIMARY or config_path in self._documents or self._find(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self._folders)

    def has_group(self, name: str) -> bool:
        """Whether a folder of that name holds config files."""
        return bool(re.fullmatch(r"[\w-]+(/[\w-]+)*", name) and self.list(name, ObjectType.CONFIG))

    def require(self, group: str, option: str, place: str) -> str:
        """The path of a group's option, which must exist."""
        if not self.is_config(f"{group}/{option}"):
            options = self.list(group, ObjectType.CONFIG)
            raise ConfigError(f"{place}: there is no {group} named '{option}'. {suggest(option, options)}")
        return f"{group}/{option}"

    def _defaults(self, document: Document) -> list[Any]:
        """A `defaults` list in the one form in which any number of files can name benchmarks and suites."""
        entries: list[Any] = []
        overriding: list[Any] = []
        for index, entry in enumerate(as_list(document.data["defaults"])):
            place = f"{document.path}:{document.lines.get(('defaults', index), 1)}"
            name, value = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
            group = name.removeprefix("override ").lstrip("/")
            if group in ("bench", "suite"):
                entries += ["/" + self.require(group, str(option), place) for option in as_list(value)]
            elif group == "profile" and document.path != self._fixed[ROOT]:
                self.require(group, profile_mode(value), place)
                overriding.append({"override /profile": profile_mode(value)})
            elif group == "measure" and value is not None:  # the root config has its values, and no file to override
                entries.append("/" + self.require(group, str(value), place))
            elif group.startswith("hydra/"):
                overriding.append({f"override /{group}": value})
            elif entry not in ("config", "/config") or self._find("config") not in (document.path, self._fixed[ROOT]):
                entries.append(entry)
        return [*entries, *([] if "_self_" in entries else ["_self_"]), *overriding]

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path == PRIMARY:
            primary = OmegaConf.create({"defaults": [ROOT, *self.defaults, "_self_"]})
            return ConfigResult(self.provider, self.full_path(), primary, {"package": None})
        document = self.document(config_path)
        assert document is not None
        data = _protect_code(document.data)
        if "defaults" in data:
            data["defaults"] = self._defaults(document)
        package = document.package
        if package is None and _is_bare(data):
            package = f"bench.{bench_name(document.path)}"
        elif package is None and config_path.startswith("bench/") and "bench" not in data:
            package = "bench"
        elif package is None and (config_path.startswith(("suite/", "bench/")) or "/" not in config_path):
            package = "_global_"
        if package == "_global_":
            # Anchors need somewhere to stand, and a key with nothing under it says nothing.
            data = {key: value for key, value in data.items() if not key.startswith(("_", ".")) and value is not None}
            if "profile" in data and not isinstance(data["profile"], dict):
                data["profile"] = {"mode": profile_mode(data["profile"])}
        try:
            config = OmegaConf.create(data)
        except OmegaConfBaseException as error:
            line = next((line for key, line in document.lines.items() if dotted(key) == error.full_key), 1)
            raise ConfigError(
                f"{document.path}:{line}: {error.full_key}: bad interpolation ({str(error).splitlines()[0]}). "
                "Write \\${ for a literal ${"
            ) from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for folder in self._folders:
            for path in (folder / config_path).glob("[!._]*"):
                if path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP:
                    names.add(path.stem)
                elif path.is_dir() and results_filter != ObjectType.CONFIG and any(path.glob("*.y*ml")):
                    names.add(path.name)
        return sorted(names)


def bench_name(path: Path) -> str:
    """What a file that holds one bare benchmark names it."""
    return "".join(character if character.isalnum() or character == "-" else "_" for character in path.stem)
