"""`runner.bench` and `runner.run` keep their servers within one process, and only while new ones would be the same."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from runner.launch.stamps import Stamps, stamp_of

START = """
import os, shutil, sys, runner

def server(**keys):
    def call():
        with open(NOTE, "w") as file:
            print(os.getppid(), os.getcwd(), sys.modules["sitecustomize"].SEEN, file=file)
    frame = runner.bench(call, measure={"warmup": 0, "samples": 1}, **({"mlflow": {"enabled": False}} | keys))
    assert list(frame.status) == ["ok"], frame.reason[0]
    return open(NOTE).read().split()

NOTE = os.path.abspath("note")
"""


def start(kernrig, script):
    kernrig.write("site/sitecustomize.py", "import os; SEEN = os.environ.get('MODE', 'a')")
    path = os.pathsep.join(filter(None, [str(kernrig.folder / "site"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, kernrig.write("script.py", START + script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=kernrig.folder, env={**os.environ, "PYTHONPATH": path}, **pipes)


def run(kernrig, script):
    process = start(kernrig, script)
    output = process.communicate()[0]
    assert process.returncode == 0 and "Traceback" not in output, output


@pytest.mark.slow
def test_the_server_stays_until_what_it_began_with_changes(kernrig):
    script = """
first = server()
assert runner.run("bench=copy", "size=1KiB", "measure=quick", "mlflow.enabled=false").exit_code == 0
assert server() == first

os.environ["MODE"] = "b"
assert server()[2] == "b"
os.chdir("site")
assert server()[1] == os.getcwd()
open("sitecustomize.py", "w").write("import os; SEEN = os.environ.get('EDOM', 'c')")
assert server()[2] == "c"

os.mkdir("elsewhere")
open("elsewhere/late.py", "w").write("def call(): pass")
sys.path.append(os.path.abspath("elsewhere"))
import late
assert runner.bench(lambda: late.call(), measure={"samples": 1}, mlflow={"enabled": False}).status[0] == "ok"
"""
    run(kernrig, script)


@pytest.mark.slow
def test_mlflows_client_stays_until_its_store_is_removed(kernrig):
    script = """
import psutil, sqlite3
def logged():
    server(mlflow={"enabled": True})
    clients = [child.pid for child in psutil.Process().children() if "runner.mlflow.store" in child.cmdline()]
    return clients, sqlite3.connect("outputs/mlflow.db").execute("select count(*) from runs").fetchone()[0]

([client], count) = logged()
assert count == 1 and logged() == ([client], 2)
shutil.rmtree("outputs")
([other], count) = logged()
assert count == 1 and other != client
"""
    run(kernrig, script)


@pytest.mark.slow
def test_a_forked_child_has_its_own_server_and_leaves_its_parents(kernrig):
    script = """
first = server()
if not os.fork():
    sys.exit(server()[0] == first[0])
assert os.wait()[1] == 0 and server() == first
"""
    run(kernrig, script)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_all_ends_with_the_process_though_a_child_of_it_lives_on(kernrig, ending):
    script = """
import signal, torch
signal.signal(signal.SIGINT, lambda *_: sys.exit())
server(mlflow={"enabled": True})
if child := os.fork():
    print("child", child, flush=True)
signal.pause()
"""
    with start(kernrig, script) as process:
        child = psutil.Process(next(int(line.split()[1]) for line in process.stdout if line.startswith("child")))
        helpers = set(psutil.Process(process.pid).children(recursive=True)) - {child}
        process.send_signal(ending)
        alive = psutil.wait_procs(helpers, 20)[1]
        left = [helper.cmdline() for helper in alive if helper.status() != psutil.STATUS_ZOMBIE]
        child.kill()
    assert len(helpers) >= 3 and not left


CHANGES = {
    "edit": lambda root: (root / "site-packages/lib.py").write_text("bb"),
    "removal": lambda root: (root / "site-packages/lib.py").unlink(),
    "new package": lambda root: (root / "site-packages/other").mkdir(),
    "moved editable": lambda root: (root / "site-packages/mine.pth").write_text("/elsewhere"),
    "shadow": lambda root: (root / "lib.py").touch(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_stamps_notice_what_an_import_would(tmp_path, change):
    (site := tmp_path / "site-packages").mkdir()
    (site / "mine.pth").write_text("/here")
    (site / "lib.py").write_text("a")
    loaded = [str(site / "lib.py")], [str(tmp_path), str(site)], ["lib"]
    written_ns = stamp_of(site / "lib.py")[0]
    assert not Stamps(written_ns, *loaded).hold()  # it may have been written after its import
    stamps = Stamps(written_ns + 1, *loaded)
    (tmp_path / "kernel.py").touch()
    (site / "__pycache__").mkdir()
    assert stamps.hold()
    CHANGES[change](tmp_path)
    assert not stamps.hold()
