"""Each command works as a process of its own. Other tests run them warm, where an import can never be missing."""

import socket

import pytest

from runner.cli.args import COMMANDS
from tests.conftest import QUICK, Kernrig
from tests.nccl_logs import text_log
from tests.support.repositories import git

pytestmark = pytest.mark.cold

# The arguments of each command, and a piece of what it then prints. The command with no name is a run.
USES = {
    "": (["b.yaml", *QUICK], "1 ok"),
    "init": (["f.py:f"], "kind: python"),
    "capture": (["b.yaml", "-o", "ops.yaml", *QUICK], "makes no op that can be captured"),
    "plan": (["b.yaml"], "1 case"),
    "list": ([], "bench=all_reduce"),
    "resume": ([], "1 ok"),
    "ab": (["b.yaml", "b.yaml", "--max-rounds=1", *QUICK], "1 inconclusive"),
    "compare": (["latest", "latest"], "1 inconclusive"),
    "history": ([], "over 2 runs"),
    "bisect": (["HEAD~1", "HEAD", "b.yaml", "--max-rounds=1", *QUICK], "No commit is named"),
    "report": (["--format=csv"], "time_us"),
    "import": (["nccl.log", "mlflow.enabled=false"], "all_reduce: world_size=4"),
    "ui": (["--port={taken_port}"], "Choose another with --port"),  # which is the last thing that it prepares
    "sync": ([], "2 series copied"),
    "doctor": ([], "none. Python functions"),
}
EXIT_CODES = {"capture": 1, "bisect": 1, "ui": 2}


@pytest.fixture
def project(kernrig):
    """Two commits of a benchmark, with a run of each."""
    git(kernrig.folder, "init")
    kernrig.write(".gitignore", "outputs\n__pycache__\n")
    kernrig.write("nccl.log", text_log())
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f', threads: 1}")
    for number in range(2):
        kernrig.write("f.py", f"def f(): return {number}")
        git(kernrig.folder, "add", "--all")
        git(kernrig.folder, "commit", "--message=A change")
        Kernrig(kernrig.folder).quick("b.yaml")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_a_command_works_from_a_cold_start(kernrig, project, command):
    assert command in USES, "give the new command a use in this file"
    arguments, printed = USES[command]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [word.format(taken_port=listener.getsockname()[1]) for word in arguments]
        done = kernrig(*command.split(), *words, code=EXIT_CODES.get(command, 0))
    assert printed in done.stdout + done.stderr and "Traceback" not in done.stderr
