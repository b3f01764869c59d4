"""Where code outside a project's directory comes from: a package manager, or perhaps the project itself."""

import importlib.metadata
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlparse

from runner.installed import is_installed, is_standard_library, is_system_file
from runner.plan.sources import is_cached_by_content

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _project_names(folder: Path, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if os.path.basename(name) == "pyproject.toml":
            with suppress(OSError, ValueError, KeyError):
                yield _normal(tomllib.loads((folder / name).read_text(encoding="utf-8"))["project"]["name"])


def _is_from(distribution: importlib.metadata.Distribution, folders: Iterable[Path]) -> bool:
    url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
    return url.scheme == "file" and any(map(Path(unquote(url.path)).resolve().is_relative_to, folders))


def _package_folders(place: Path) -> list[Path]:
    """The folders that may hold distributions, if `place` is such a folder or an environment."""
    return [place, *place.glob("lib/python*/*-packages")]


def installed_from(folder: Path, pythons: Iterable[str]) -> set[str]:
    """Name the distributions that were installed from `folder`, for this Python or for one of `pythons`."""
    others = (place for python in pythons for up in Path(python).parents for place in _package_folders(up))
    distributions = importlib.metadata.distributions(path=[*sys.path, *map(str, others)])
    return {distribution.name for distribution in distributions if _is_from(distribution, [folder])}


class Provenance:
    """The origins of installed files, for a project whose files have `names` in `folder` and that lives at `homes`."""

    def __init__(self, folder: Path, names: Iterable[str], homes: Iterable[Path]) -> None:
        self._projects = set(_project_names(folder, names))
        self._homes = list(homes)
        self._records = cache(self._read_records)
        self._conda_records = cache(self._read_conda_records)

    def is_foreign(self, path: str) -> bool:
        """Whether a module, a library or a program is known to be no product of the project's."""
        if is_system_file(path) or is_standard_library(path) or is_cached_by_content(path):
            return True
        if (distribution := self._owner(path)) is not None:
            return not self._is_projects(distribution)
        if path.endswith(".py"):  # installed by hand, or a source of another project's
            folders = (folder for folder in Path(path).parents if folder != Path.home())
            return is_installed(path) or any(
                (up / name).exists() for up in folders for name in (".git", *PROJECT_FILES)
            )
        if Path(path).with_name("libcuda.so.1").exists():  # NVIDIA's driver, wherever a container has mounted it
            return True
        if os.path.basename(path).startswith(("python", "libpython")) and path.startswith(sys.base_prefix):
            return True
        return any(json.dumps(os.path.relpath(path, up)) in self._conda_records(up) for up in Path(path).parents)

    def is_of_another_project(self, package: str) -> bool:
        """Whether an installed package is known to have no more than its name in common with the project's."""
        distribution = self._owner(os.path.join(package, "__init__.py"))
        return bool(self._projects) and distribution is not None and not self._is_projects(distribution)

    def _is_projects(self, distribution: importlib.metadata.Distribution) -> bool:
        return _is_from(distribution, self._homes) or _normal(distribution.name or "") in self._projects

    def _owner(self, path: str) -> importlib.metadata.Distribution | None:
        """The distribution whose record lists a file."""
        for up in Path(path).parents:
            for folder, record, distribution in self._records(up):
                if f"\n{os.path.relpath(path, folder)}," in record:
                    return distribution
        return None

    @staticmethod
    def _read_records(place: Path) -> list[tuple[Path, str, importlib.metadata.Distribution]]:
        """The distributions in a folder of packages, or in the environment at `place`."""
        return [
            (folder, "\n" + (distribution.read_text("RECORD") or ""), distribution)
            for folder in _package_folders(place)
            for distribution in importlib.metadata.distributions(path=[str(folder)])
        ]

    @staticmethod
    def _read_conda_records(prefix: Path) -> str:
        return "".join(path.read_text(encoding="utf-8") for path in prefix.glob("conda-meta/*.json"))
