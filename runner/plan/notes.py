"""The notes that a worker leaves in its scratch folder for its own host, which reads them even after a crash."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Literal

from runner.framing import FrameBuffer, frame
from runner.protocol import SCRATCH_VARIABLE

Topic = Literal["files", "imports"]  # the user's files that it has read, and the modules that its first case imported
_FOLDER = "notes"  # the files beside it are kept with the run


def leave_note(topic: Topic, value: object) -> None:
    """Add a note. One that cannot be written costs only time, or a file that `--watch` does not know of."""
    with contextlib.suppress(OSError, KeyError):
        (folder := Path(os.environ[SCRATCH_VARIABLE], _FOLDER)).mkdir(exist_ok=True)
        with (folder / topic).open("ab") as file:
            file.write(frame(json.dumps(value).encode()))


def read_notes(scratch: Path, topic: Topic) -> list[Any]:
    try:
        return list(map(json.loads, FrameBuffer().feed((scratch / _FOLDER / topic).read_bytes())))
    except (OSError, ValueError):
        return []
