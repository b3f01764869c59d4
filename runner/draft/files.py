"""The new files that `init`, `capture` and `import` write: a config, and perhaps a folder beside it."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.errors import ConfigError


def require_new(command: str, config: Path, *others: Path) -> None:
    """Refuse, before any work is done, a config that has another ending or whose files are there already."""
    for path in filter(os.path.lexists, (config, *others)):
        raise ConfigError(f"{path} is there already, and {command} overwrites nothing. Choose another name for -o")
    if config.suffix not in (".yaml", ".yml"):
        raise ConfigError(f"{config} is to be a config, so it must end in .yaml")


@contextlib.contextmanager
def new_files(files: Mapping[Path, str | bytes | Path]) -> Iterator[None]:
    """Write texts, bytes and copies of files. If that or the block fails, nothing of them is left."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            try:
                for folder in reversed([parent for parent in path.parents if not parent.exists()]):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    if isinstance(content, Path):
                        with content.open("rb") as source:
                            shutil.copyfileobj(source, file)
                    else:
                        file.write(content.encode() if isinstance(content, str) else content)
            except OSError as error:
                raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        yield
        undo.pop_all()
