"""Temporary folders that are removed even if kernrig is killed."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner.errors import StorageError

# Its input ends when we do. The second try is for what a dying process wrote during the first.
_REMOVE_AT_END_OF_INPUT = 'read -r line; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


@contextlib.contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A folder for its owner alone. A shell stands by to remove it, since nothing of ours runs after SIGKILL."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix)).resolve()
    except OSError as error:
        raise StorageError(f"cannot make a temporary folder: {error}. Free some space, or set TMPDIR") from None
    with subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,  # so that it survives a signal to our whole group
    ) as remover:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            remover.kill()  # a process that the user's script forked may hold the pipe open
