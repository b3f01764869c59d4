"""Keeping Inductor's caches of whole graphs from handing back old code.

Their keys have a custom op's name, but not its backward, its fake or its decomposition. So a worker's environment turns
them off. This module is for the user who turns them on.
"""

import hashlib

from runner.results.warnings import CaseWarning, warning
from runner.worker import torch_internals


class GraphCaches:
    """Ties the cached graphs to the user's code that this process has loaded."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def note_code(self, content: bytes) -> None:
        self._digest.update(content)
        torch_internals.tag_graph_caches(self._digest.hexdigest()[:16])

    def warnings(self) -> list[CaseWarning]:
        overruled = torch_internals.overruled_graph_caches()
        warnings = [warning("graph_cache_off", name=name, variable=variable) for name, variable in overruled.items()]
        return [*warnings, warning("cached_graph")] if torch_internals.took_cached_graph() else warnings
