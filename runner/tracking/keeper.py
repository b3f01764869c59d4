"""A process that runs a command for as long as its own input is open, so that not even SIGKILL leaves the command on.

It must lead a process group, all of which it ends. The arguments are a scratch folder to remove, and the command.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading


def _end_with_input(scratch: str) -> None:
    while os.read(0, 1):
        pass
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    watcher = threading.Thread(target=_end_with_input, args=(sys.argv[1],), daemon=True)
    watcher.start()
    sys.exit(subprocess.call(sys.argv[2:], stdin=subprocess.DEVNULL))
