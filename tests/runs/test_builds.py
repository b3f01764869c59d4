"""The command of `--build`: its processes, its locks and its secrets."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.cluster.network import wait_for
from tests.support.repositories import git

AB = ["b.yaml", "--max-rounds=1", "mlflow.enabled=false"]


@pytest.fixture
def cache(kernrig, tmp_path_factory, monkeypatch):
    git(kernrig.folder, "init", "--initial-branch=main")
    kernrig.write(".gitignore", "outputs\n__pycache__\n")
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f', threads: 1}")
    for number in range(2):
        kernrig.write("f.py", f"def f(): return {number}")
        git(kernrig.folder, "add", "--all")
        git(kernrig.folder, "commit", "--message=A change")
    monkeypatch.setenv("KERNRIG_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGHUP, 129), (signal.SIGTERM, 143)])
def test_a_build_ends_with_kernrig_and_so_does_what_it_detached(kernrig, cache, number, code):
    build = f"setsid sleep 100 & echo $$ $! > {cache}/draft; mv {cache}/draft {cache}/pids; sleep 100"
    process = kernrig.start("ab", "git:HEAD~1", "git:HEAD", *AB, "--build", build)
    wait_for((cache / "pids").exists, "the build")
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1] and process.returncode == code
    wait_for(lambda: all(is_gone(int(pid)) for pid in (cache / "pids").read_text().split()), "its end", 20)


def test_no_checkout_or_other_temporary_folder_is_left_after_sigkill(kernrig, cache, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary := cache / "a b"))
    temporary.mkdir()
    kernrig.write("f.py", f"import time\ndef f(): open('{cache}/called', 'w'); time.sleep(100)")
    git(kernrig.folder, "commit", "--all", "--message=Wait")
    with kernrig.start("ab", "git:HEAD~1", "git:HEAD", *AB) as process:
        wait_for((cache / "called").exists, "the call")
        assert len(list(temporary.glob("kernrig-*"))) == 3
        process.kill()
    wait_for(lambda: not list(temporary.glob("kernrig-*")), "their removal", 20)


def test_a_hangup_is_ignored_under_nohup(kernrig, cache):
    build = f"touch {cache}/started; until [ -e {cache}/go ]; do sleep 0.05; done; exit 7"
    ignoring = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    process = kernrig.start("ab", "git:HEAD~1", "git:HEAD", *AB, "--build", build, **ignoring)
    wait_for((cache / "started").exists, "the build")
    process.send_signal(signal.SIGHUP)
    (cache / "go").touch()
    assert "--build exited with 7" in process.communicate()[1]


def test_a_build_that_escapes_cannot_write_into_the_next(kernrig, cache):
    first = f"mkdir {cache}/once && echo $PPID > {cache}/once/keeper"
    escaping = f'until [ -e {cache}/go ]; do sleep 0.05; done; touch "$PWD/stale"; touch {cache}/written'
    second = f"touch {cache}/go; until [ -e {cache}/written ]; do sleep 0.05; done; ! ls stale"
    arguments = [
        "ab",
        "git:HEAD~1",
        "git:HEAD",
        *AB,
        "--build",
        f"if {first}; then exec 2>&-; {escaping}; else {second}; fi",
    ]
    process = kernrig.start(*arguments)
    keeper = int(wait_for(lambda: "".join(map(Path.read_text, cache.glob("once/keeper"))), "the build"))
    process.send_signal(signal.SIGSTOP)
    os.kill(keeper, signal.SIGKILL)
    process.kill()
    process.communicate()
    kernrig(*arguments)


@pytest.mark.slow
def test_commands_that_build_in_opposite_orders_both_end(kernrig, cache):
    both_have_one = f"touch {cache}/$$.began; until [ $(ls {cache}/*.began | wc -l) -ge 2 ]; do sleep 0.05; done"
    sides = ["git:HEAD~1", "git:HEAD"]
    processes = [kernrig.start("ab", *order, *AB, "--build", both_have_one) for order in (sides, sides[::-1])]
    try:
        told = [process.communicate(timeout=120)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], told


def test_no_secret_of_a_build_is_stored_or_shown_and_its_checkout_is_private(kernrig, cache):
    kernrig.write(
        "f.py", "import os\ndef f(): raise OSError(repr(os.environ['A_PASSWORD']), 'http://h/?sig=swordfish')"
    )
    kernrig.write("untracked.txt", "private")
    build = "PIP_TOKEN=swordfish-1 sh -c '/bin/echo $PIP_TOKEN $A_PASSWORD http://u:swordfish@h' --password swordfish-2"
    outputs = ["-o", "outputs/c.md", "-o", "outputs/j.xml", "-o", "outputs/v.json", "-o", "outputs/v.csv"]
    arguments = ["ab", "git:HEAD", ".", *AB[:-1], "env.GITHUB_PAT=swordfish", f"--build={build}", *outputs]
    done = kernrig(*arguments, env={"A_PASSWORD": "swordfish\\3"}, code=1)
    assert (kernrig.latest / "1/logs/build.log").read_text() == "<redacted> <redacted> http://u:<redacted>@h\n"
    files = [*kernrig.folder.glob("outputs/**/*"), *cache.glob("revisions/*")]
    assert [path for path in files if path.is_file() and b"swordfish" in path.read_bytes()] == []
    assert "swordfish" not in done.stdout + done.stderr
    (copy,) = cache.glob("revisions/*/*/*/untracked.txt")
    assert not any(path.stat().st_mode & 0o077 for path in (copy.parents[1], *cache.glob("revisions/*.log")))
