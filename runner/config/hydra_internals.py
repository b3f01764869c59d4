"""All that kernrig uses of Hydra beyond its public interface. pyproject.toml caps Hydra's version for this.

The public `compose` cannot take a config source of ours, tell which files were merged, or call callbacks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig

__all__ = ["Callbacks", "Hydra", "Loader", "range_of", "resolving"]


class Loader(ConfigLoaderImpl):
    """Hydra's loader, reading from `source`. It calls `on_file(name, package, loaded)` for each file, in order."""

    def __init__(self, source: ConfigSource, on_file: Callable[[str, str, DictConfig], None]) -> None:
        if version.getbase() != version._get_version("1.3"):
            version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "kernrig")
        super().__init__(create_config_search_path(None))
        self.repository.sources.insert(1, source)
        self._on_file = on_file

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        loaded: Any = super()._load_single_config(default, repo)
        self._on_file(default.config_path, default.package, loaded.config)
        return loaded


@contextlib.contextmanager
def resolving(node: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` read this node. The program that imports kernrig may have a Hydra config of its own."""
    holder = HydraConfig.instance()
    before = holder.cfg
    holder.set_config(node)
    try:
        yield
    finally:
        holder.cfg = before


def range_of(override: Any) -> tuple[float, float, float]:
    """The start, stop and step of a parsed `range(...)`, without going through its values."""
    sweep = override._value
    return float(sweep.start), float(sweep.stop), float(sweep.step)
