"""Whether a file is part of an installed package, or of the standard library."""

import os
import re
import site
import sysconfig

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def _package_folder_pattern() -> re.Pattern[str]:
    """Match the folders that this Python installs packages in, and any folder that has the very name of one.

    The second sort belong to other environments, such as one inside a repository, or the one of `runtime.python`.
    """
    folders = {*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("purelib", "platlib"))}
    names = sorted({re.escape(os.path.basename(folder)) for folder in folders})
    return re.compile(f"(?:.*/)?(?:{'|'.join(names)})(?=/|$)")


_PACKAGE_FOLDER = _package_folder_pattern()


def package_folder(path: str) -> str | None:
    """The innermost folder of installed packages that holds `path` or is `path`, if there is one."""
    match = _PACKAGE_FOLDER.match(path)
    return match[0] if match else None


def is_installed(path: str) -> bool:
    return package_folder(path) is not None


def is_standard_library(path: str) -> bool:
    """Whether `path` is in Python's own library. The package folder may lie inside that, and does not count."""
    return (path + os.sep).startswith(_STANDARD_LIBRARY) and not is_installed(path)
