"""The entry of every process that the supervisor starts here: `ROLE SUPERVISOR_PID ARGUMENTS...`.

The role is `server` (forkserver.py), `keeper` (lifetime.py), `rank` (main.py) or `relay` (relay.py).
"""

import gc
import os
import signal
import sys

from runner.worker.heap import settle_heap
from runner.worker.lifetime import die_with, run_keeper

role, supervisor, *arguments = sys.argv[1:]
# Before the slow imports. Under a profiler the parent is the tool, and the worker leaves when its socket closes.
# A server or a keeper is only asked to end, so that it can end its descendants first.
die_with(int(supervisor) or os.getppid(), signal.SIGTERM if role in ("server", "keeper") else signal.SIGKILL)
settle_heap()  # while the heap has no room for its block
if role == "keeper":
    run_keeper(arguments)
elif role == "server":
    gc.disable()  # until the imports are over, which make many objects and little garbage
    from runner.worker.forkserver import serve

    serve(arguments[0], int(arguments[1]), int(arguments[2]))
elif role == "rank":
    from runner.worker.main import run_worker

    run_worker(arguments[0], int(arguments[1]))
else:
    from runner.worker.relay import relay

    relay(arguments[0], int(arguments[1]))
