"""Started by the supervisor as `server`, `rank` or `relay`, with its own process id and then that role's arguments."""

import os
import sys

from runner.worker.lifetime import die_with

role, supervisor, *arguments = sys.argv[1:]
# Before the slow imports. Under a profiler the parent is the tool, and the worker leaves when its socket closes.
die_with(int(supervisor) or os.getppid())
if role == "server":
    from runner.worker.server import serve

    serve(arguments[0], int(arguments[1]), int(arguments[2]))
elif role == "rank":
    from runner.worker.rank import run_worker

    run_worker(arguments[0], int(arguments[1]))
else:
    from runner.worker.relay import relay

    relay(arguments[0], int(arguments[1]))
