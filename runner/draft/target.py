"""The target of `kernrig init`: a file, and the name of something in it."""

import os
import re
from pathlib import Path

from runner.draft.cuda_file import CudaFile
from runner.draft.draft import Offer
from runner.draft.python import PythonFile, draft_python
from runner.draft.triton import draft_triton
from runner.errors import ConfigError, suggest
from runner.plan.definitions import split_list
from runner.runs.finished import Listener
from runner.textfiles import expand_home

_SUFFIXES = ("py", "cu", "cuh", "cpp", "cc", "cxx", "h", "hpp")
_TARGET = re.compile(rf"(.+\.(?:{'|'.join(_SUFFIXES)}))(?::(.*))?", re.DOTALL)


class Target:
    """A file that has been read, and the name that was asked for in it, if one was."""

    def __init__(self, word: str) -> None:
        if not (parts := _TARGET.fullmatch(word)):
            raise ConfigError(f"{word} names no Python or CUDA file. Write it as k.py:name or k.cu:name")
        self.written, self.name = parts[1], parts[2] or None
        path = expand_home(self.written)
        if not os.path.isfile(path):
            beside = [str(path.with_name(file.name)) for file in path.parent.glob(f"*{path.suffix}")]
            raise ConfigError(f"there is no file {self.written}. {suggest(self.written, beside)}")
        path = path.parent.resolve() / path.name
        try:
            self._file = PythonFile(path) if path.suffix == ".py" else CudaFile(path)
        except OSError as error:
            raise ConfigError(f"cannot read {self.written}: {error.strerror}") from None

    def offers(self) -> list[Offer]:
        if not (offers := self._file.offers()):
            raise ConfigError(f"{self.written} defines no kernel, function or module")
        return offers

    def _meant(self, name: str) -> str:
        """The one offer that a name means. It may leave out namespaces, and the parameters of an overload."""
        names = [offer.name for offer in self._file.offers()]
        meant = [one for one in names if f"::{one.partition('(')[0]}".endswith(f"::{name}")]
        if name in names or (not meant and isinstance(self._file, CudaFile) and self._file.has_kernel_macros):
            return name
        if len(meant) > 1:
            raise ConfigError(f"{name} may mean {' or '.join(map(repr, meant))}. Name one of those")
        if not meant:
            raise ConfigError(f"{self.written} has no kernel, function or module '{name}'. {suggest(name, names)}")
        return meant[0]

    def draft(self, folder: Path, listener: Listener) -> str:
        """The YAML of a benchmark, for a file in `folder`."""
        file, name = self._file, str(self.name)
        if isinstance(file, PythonFile):
            name = self._meant(name)
            return (draft_triton if file.is_triton(name) else draft_python)(file, name, folder).text()
        from runner.draft.cuda import draft_cuda

        name, template = (parts[1], parts[2]) if (parts := re.fullmatch(r"(.+?)<(.*)>", name)) else (name, "")
        return draft_cuda(file, self._meant(name), split_list(template), folder, listener).text()
