"""The config folders, as the source from which Hydra reads files through kernrig's own YAML reader."""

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
from runner.config.scalars import plain
from runner.errors import ConfigError, suggest

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Names that no user's file can have, so that a FILE called config.yaml replaces nothing.
PRIMARY, ROOT, FILE = "_command_line_", "_root_", "_file_"
_SUFFIXES = (".yaml", ".yml")
_MAX_NAME_LENGTH = 250
_PROFILE_MODES = {"true": "external", "on": "external", "false": "none", "off": "none"}


def profile_mode(value: object) -> str:
    """The option of the group `profile` that a value names."""
    return _PROFILE_MODES.get(word(value), word(value))


def _bench_name(path: Path) -> str:
    """The name of the bare benchmark that a file holds."""
    return "".join(character if character.isalnum() or character == "-" else "_" for character in path.stem)


def _package(name: str, document: Document) -> str | None:
    """The key that a file's keys go under, in Hydra's notation. None leaves it to Hydra, which takes the group."""
    data = document.data
    if document.package is not None:
        return document.package
    if isinstance(data.get("kind"), str) or ("variants" in data and "bench" not in data):
        return f"bench.{_bench_name(document.path)}"
    if name.startswith("bench/") and "bench" not in data:
        return "bench"
    if name.startswith(("suite/", "bench/")) or "/" not in name:
        return "_global_"
    return None


def _without_code(data: Any) -> Any:
    """Data without its source code, where OmegaConf would take `${` for an interpolation."""
    if not isinstance(data, dict):
        return data
    return {key: _without_code(value) for key, value in data.items() if key != "code" or "${" not in str(value)}


def _as_read(data: Any) -> Any:
    """A copy of a Python program's data, with lists for its tuples, as a file would give it."""
    if isinstance(data, Mapping):
        return {key: _as_read(value) for key, value in data.items()}
    return [_as_read(item) for item in data] if isinstance(data, list | tuple) else data


class Folders(ConfigSource):
    """Several folders as one source, the first winning. A file is read once, so editing it changes no later job."""

    def __init__(self, folders: list[Path], file: Path | None, data: Mapping[str, Any] | None = None) -> None:
        super().__init__("main", f"{self.scheme()}://{', '.join(map(str, folders))}")
        self.defaults: list[str] = []  # the files that the primary config names after the root's
        self._folders = folders
        self._fixed = {ROOT: BUILT_IN / "config.yaml", **({FILE: file} if file else {})}
        self._documents: dict[str, Document] = {}
        if file and data is not None:
            self._documents[FILE] = Document(file, _as_read(data), {}, None, "")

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
        names = [name for name in names if len(name) < _MAX_NAME_LENGTH]
        paths = (folder / name for folder in self._folders for name in names)
        return next((path for path in paths if path.is_file()), None)

    def document(self, name: str) -> Document | None:
        """The file of a name such as bench/copy, if there is one."""
        if name not in self._documents and (path := self._find(name)):
            self._documents[name] = read_document(path)
        return self._documents.get(name)

    def contents(self, name: str, document: Document) -> dict[str, Any]:
        """The keys that a file adds to the config."""
        data = {key: value for key, value in document.data.items() if key != "defaults"}
        if _package(name, document) == "_global_":
            # Anchors need somewhere to stand, and a key with nothing under it says nothing.
            data = {key: value for key, value in data.items() if not key.startswith(("_", ".")) and value is not None}
            if "profile" in data and not isinstance(data["profile"], dict):
                data["profile"] = {"mode": profile_mode(data["profile"])}
        return data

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
        if "_self_" not in entries:
            entries.append("_self_")
        return [*entries, *overriding]

    def load_config(self, config_path: str) -> ConfigResult:
        """Give Hydra a file. It needs all the keys, since its own node may refer to them."""
        if config_path == PRIMARY:
            primary = OmegaConf.create({"defaults": [ROOT, *self.defaults, "_self_"]})
            return ConfigResult(self.provider, self.full_path(), primary, {"package": None})
        document = self.document(config_path)
        assert document is not None
        data = _without_code(self.contents(config_path, document))
        if "defaults" in document.data:
            data["defaults"] = self._defaults(document)
        try:
            config = OmegaConf.create(plain(data))
        except OmegaConfBaseException as error:
            line = next((line for key, line in document.lines.items() if dotted(key) == error.full_key), 1)
            raise ConfigError(
                f"{document.path}:{line}: {error.full_key}: bad interpolation ({str(error).splitlines()[0]}). "
                "Write \\${ for a literal ${"
            ) from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": _package(config_path, document)})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for folder in self._folders:
            for path in (folder / config_path).glob("[!._]*"):
                if path.suffix in _SUFFIXES and results_filter != ObjectType.GROUP:
                    names.add(path.stem)
                elif path.is_dir() and results_filter != ObjectType.CONFIG and any(path.glob("*.y*ml")):
                    names.add(path.name)
        return sorted(names)
