"""Finding the Python that `runtime.python` names."""

import os
import shutil
from typing import Any

from runner.config.origins import Origins
from runner.config.reader import KeyPath
from runner.errors import ConfigError


def with_interpreter(layer: dict[str, Any], key: KeyPath, origins: Origins) -> dict[str, Any]:
    """The root's keys or a benchmark's, with a whole path. Following a link would leave the environment."""
    layer = dict(layer)
    if named := (layer.get("runtime") or {}).get("python"):
        place = (*key, "runtime", "python")
        path = os.path.normpath(origins.folder(place) / os.path.expanduser(str(named)))
        if not (
            found := shutil.which(os.path.join(path, "bin", "python")) or shutil.which(path) or shutil.which(str(named))
        ):
            raise ConfigError(
                origins.explain(place, f"{path} is no Python that can be run, and no environment with one")
            )
        layer["runtime"] = {"python": os.path.abspath(found)}
    if variants := layer.get("variants"):
        layer["variants"] = {
            label: variant and with_interpreter(variant, (*key, "variants", label), origins)
            for label, variant in variants.items()
        }
    return layer
