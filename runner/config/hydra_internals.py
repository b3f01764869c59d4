"""All that kernrig uses of Hydra beyond its public interface. pyproject.toml caps Hydra's version for this.

The public `compose` cannot take a config source of ours, tell which files were merged, or call callbacks.
"""

from collections.abc import Callable
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigSource

__all__ = ["Callbacks", "Hydra", "Loader", "range_of"]


class Loader(ConfigLoaderImpl):
    """Reads from `source`, and calls `on_merge(path, package)` for each file in the order in which they are merged."""

    def __init__(self, source: ConfigSource, on_merge: Callable[[str, str], None]) -> None:
        if version.getbase() != version._get_version("1.3"):
            version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "kernrig")
        super().__init__(create_config_search_path(None))
        self.repository.sources.insert(1, source)
        self._on_merge = on_merge

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        self._on_merge(default.config_path, default.package)
        return super()._load_single_config(default, repo)


def range_of(override: Any) -> tuple[float, float, float]:
    """The start, stop and step of a parsed `range(...)`, without going through its values."""
    sweep = override._value
    return float(sweep.start), float(sweep.stop), float(sweep.step)
