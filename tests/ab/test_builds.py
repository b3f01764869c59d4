"""The cache of built checkouts, with real builds under a real strace."""

import os
import random
import shlex
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

import pytest

from runner.ab.builds import BuildFailed, Builds
from runner.ab.export import export
from runner.ab.strace import Use, read_trace
from runner.plan.sources import CACHE_KEPT_S
from tests.support.repositories import git

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class Project:
    """A checkout, and what the commands that build it have said."""

    def __init__(self, folder):
        self.source = write(folder / "my project/a.c", "#include <stdio.h>\nint f(void) { return 1; }").parent
        self.outside = folder / "outside"
        self.outside.mkdir()
        self.notices = []

    def builds(self, command):
        return Builds(command, self.notices.append)

    def build(self, command, key="key"):
        with self.builds(command).built(self.source, key, "main") as build:
            return build


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("KERNRIG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OUTSIDE", str(project.outside))
    return project


# Each part sets up one thing that a build can depend on. It returns a command that prints it, and a way to change it.


def a_file_that_keeps_its_size_and_time(folder, source, patch):
    before = write(folder / "f", "1").stat()
    return 'cat "$D/f"', lambda: os.utime(write(folder / "f", "2"), ns=(before.st_atime_ns, before.st_mtime_ns))


def a_file_that_appears(folder, source, patch):
    return 'cat "$D/sub/f" || echo none', lambda: write(folder / "sub/f", "2")


def a_file_that_goes(folder, source, patch):
    return 'test -e "$D/f"; echo $?', write(folder / "f", "").unlink


def a_relative_path_in_a_child(folder, source, patch):
    write(folder / "sub/tool", "#!/bin/sh\necho 1")
    return '(cd "$D" && cd sub && sh -c "test -x ../f; echo \\$?")', lambda: write(folder / "f", "")


def a_pattern(folder, source, patch):
    return '(cd "$D" && echo *.h)', lambda: write(folder / "new.h", "")


def a_variable(folder, source, patch):
    patch.setenv("FLAGS", "1")
    return "echo $FLAGS", lambda: patch.setenv("FLAGS", "2")


def a_variable_that_appears(folder, source, patch):
    return "echo $LATER", lambda: patch.setenv("LATER", "2")


def a_program_earlier_on_the_path(folder, source, patch):
    write(folder / "late/tool", "#!/bin/sh\necho 1")
    return 'PATH="$D/early:$D/late" tool', lambda: write(folder / "early/tool", "#!/bin/sh\necho 2")


def the_interpreter_of_a_script(folder, source, patch):
    interpreter = Path(shutil.copy("/bin/true", source.parent / "interpreter"))
    write(source / "script", f"#!{interpreter}\n")
    return "./script; echo $?", lambda: shutil.copy("/bin/false", interpreter)


def a_link_on_the_way(folder, source, patch):
    link(folder / "current", write(folder / "v1/f", "1").parent)
    write(folder / "v2/f", "2")
    return 'cat "$D/current/f"', lambda: link(folder / "current", "v2")


def a_link_in_the_checkout(folder, source, patch):
    link(source / "linked", write(folder / "f", "1"))
    return "cat linked", lambda: write(folder / "f", "2")


def a_link_that_the_build_removes(folder, source, patch):
    link(folder / "current", write(folder / "v1/f", "1").parent)
    write(folder / "v2/f", "2")
    return 'ln -s "$D/current" brief && cat brief/f && rm brief', lambda: link(folder / "current", "v2")


def a_header(folder, source, patch):
    write(folder / "late/v.h", "1")
    command = 'echo "#include <v.h>" | cc -E -P -I"$D/early" -I"$D/late" -'
    return command, lambda: write(folder / "early/v.h", "2")


def an_installed_module(folder, source, patch):
    write(folder / "version.py", "print(1)")
    command = f'PYTHONPATH="$D" {sys.executable} -S -B -c "import version"'
    return command, lambda: write(folder / "version/__init__.py", "print(2)")


PARTS = [
    a_file_that_keeps_its_size_and_time,
    a_file_that_appears,
    a_file_that_goes,
    a_relative_path_in_a_child,
    a_pattern,
    a_variable,
    a_variable_that_appears,
    a_program_earlier_on_the_path,
    the_interpreter_of_a_script,
    a_link_on_the_way,
    a_link_in_the_checkout,
    a_link_that_the_build_removes,
    a_header,
    an_installed_module,
]
NAMES = ["plain", "two words", "größe", 'a"quote', "<angle>", "back\\slash", "x) = 3", "it's, so", "new\nline"]
WAYS = ["{}", "({}) & wait", "({}) | cat", 't=$(mktemp -d) && ({}) > "$t/x" && cat "$t/x" && rm -r "$t"']


@pytest.mark.parametrize("seed", range(int(os.environ.get("BUILD_SEEDS", len(PARTS)))))
def test_a_build_is_reused_until_one_thing_that_it_depends_on_changes(project, monkeypatch, seed):
    chance = random.Random(seed)
    changed = PARTS[seed % len(PARTS)]
    parts = [changed, *chance.sample([part for part in PARTS if part is not changed], 3)]
    steps, changes = [], []
    for number, part in enumerate(parts):
        folder = project.outside / f"{chance.choice(NAMES)}{number}"
        folder.mkdir()
        step, change = part(folder, project.source, monkeypatch)
        steps.append(f"D={shlex.quote(str(folder))}; {chance.choice(WAYS).format(step)}")
        changes.append(change)
    chance.shuffle(steps)
    command = "exec > product\n" + "\n".join(steps)
    first = (project.build(command).folder / "product").read_text()

    write(project.outside / "unrelated", "")
    monkeypatch.setenv("OLDPWD", "/elsewhere")
    assert project.build(command).is_reused, project.notices
    changes[0]()
    again = project.build(command)
    assert not again.is_reused and (again.folder / "product").read_text() != first
    assert [notice.partition(",")[0] for notice in project.notices] == [
        "building main",
        "reusing the cached build of main",
        "building main again",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "make -j2",
        "cmake -B made && cmake --build made",
        f"{sys.executable} setup.py build_ext --inplace",
        "nvcc -c k.cu",
    ],
    ids=["make", "cmake", "setuptools", "nvcc"],
)
def test_the_usual_tools_are_reused(project, command):
    if not shutil.which(tool := command.split()[0]):
        pytest.skip(f"needs {tool}")
    write(project.source / "k.cu", "__global__ void k() {}")
    write(project.source / "Makefile", "a.so: a.c\n\tcc -shared a.c -o a.so\n")
    write(project.source / "CMakeLists.txt", "cmake_minimum_required(VERSION 3.10)\nproject(a C)\nadd_library(a a.c)")
    write(project.source / "setup.py", "from setuptools import *\nsetup(ext_modules=[Extension('a', ['a.c'])])")
    assert [project.build(command).is_reused for _ in range(2)] == [False, True], project.notices


def test_the_next_user_gets_what_the_build_left(project):
    command = "mkdir __pycache__ && echo 1 | tee product __pycache__/a.pyc"
    build = project.build(command)
    kept = write(project.outside / "kept", "")
    write(build.folder / "added/deep/file", "")
    write(build.folder / "__pycache__/a.pyc", "a worker's")
    link(build.folder / "data", project.outside)
    link(build.folder.parent / "sibling", project.outside)
    assert project.build(command).is_reused and kept.exists()
    names = {path.name for path in build.folder.parent.rglob("*")}
    assert names == {project.source.name, "a.c", "product", "__pycache__"}

    for damage in (lambda path: path.write_text("2\n"), Path.unlink, lambda path: link(path, kept)):
        damage(build.folder / "product")
        build = project.build(command)
        assert (build.folder / "product").read_text() == "1\n" and "product was changed" in project.notices[-1]


@pytest.mark.parametrize(
    ("command", "is_reused"),
    [
        ('echo built >> "$OUTSIDE/log"', True),
        ('cat a.c > "$OUTSIDE/product"', True),
        ('cat "$OUTSIDE/state" > product; echo more >> "$OUTSIDE/state"', False),
        ('test -e "$OUTSIDE/flag" || echo > "$OUTSIDE/flag"', False),
        ('mv "$OUTSIDE/state" . || true', False),
        ("sleep 1000 &", True),
    ],
)
def test_a_build_that_changes_what_it_reads_is_not_reused(project, command, is_reused):
    write(project.outside / "state", "")
    assert [project.build(command).is_reused for _ in range(2)] == [False, is_reused], project.notices


def test_a_product_outside_is_made_again_once_another_build_has_replaced_it(project):
    for text in ("old", "new", "old"):
        write(project.source / "a.c", text)
        project.build('cat a.c > "$OUTSIDE/product"', key=text)
        assert (project.outside / "product").read_text() == text


@pytest.mark.parametrize(("family", "reason"), [(socket.AF_INET, "used the network"), (socket.AF_UNIX, "the daemon")])
def test_a_build_that_asks_a_server_is_reused_only_within_its_command(project, monkeypatch, family, reason):
    monkeypatch.chdir(project.outside)  # the path of a socket must be short
    with socket.socket(family) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "socket")
        server.listen()
        code = f"import socket; socket.socket({int(family)}).connect({server.getsockname()!r})"
        command = f'cd "$OUTSIDE" && {sys.executable} -IS -c "{code}"'
        project.build(command)
        builds = project.builds(command)
        for is_reused in (False, True):
            with builds.built(project.source, "key", "main") as build:
                assert build.is_reused == is_reused
    assert reason in project.notices[1]


@pytest.mark.parametrize("strace", [None, "#!/bin/sh\necho not permitted >&2; exit 1"])
def test_without_strace_each_command_builds_and_says_so_once(project, monkeypatch, strace):
    monkeypatch.setenv("PATH", str(project.outside))
    if strace:
        write(project.outside / "strace", strace)
    builds = project.builds("echo made")
    with builds.built(project.source, "a", "a"), builds.built(project.source, "b", "b") as build:
        assert build.log.read_text() == "made\n"
    assert sum("strace" in notice for notice in project.notices) == 1
    assert not project.build("echo made", key="a").is_reused


def test_a_build_that_cannot_run_under_strace_runs_without(project):
    build = project.build("mkdir once && strace -o /dev/null true")
    assert (build.folder / "once").is_dir() and "cannot run under strace" in project.notices[-1]


def test_one_command_gets_two_folders_for_one_key_and_another_command_waits(project):
    builds = project.builds("true")
    other = threading.Thread(target=project.build, args=["true"])
    with builds.built(project.source, "key", "a") as one, builds.built(project.source, "key", "b") as two:
        assert one.folder.parent != two.folder.parent and one.folder.name == two.folder.name == project.source.name
        other.start()
        while other.is_alive() and "waiting" not in project.notices[-1]:
            time.sleep(0.01)
        assert other.is_alive()
    other.join()
    assert project.notices[-1].startswith("reusing")


def test_commands_that_hold_what_the_other_wants_do_not_wait(project):
    one, two = project.builds("true"), project.builds("true")
    with (
        one.built(project.source, "a", "a"),
        two.built(project.source, "b", "b"),
        one.built(project.source, "b", "b"),
        two.built(project.source, "a", "a"),
    ):
        assert sum("takes its own" in notice for notice in project.notices) == 2


def test_the_cache_is_private_and_keeps_no_secret_no_failure_and_nothing_old(project, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "sesame-street-42")
    old = project.build("echo $API_TOKEN")
    entry = old.folder.parents[1]
    assert (entry.stat().st_mode & 0o777, old.log.stat().st_mode & 0o777) == (0o700, 0o600)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]
    (entry / "record.json").write_text("{")
    assert not project.build("echo $API_TOKEN").is_reused

    os.utime(entry, (0, time.time() - CACHE_KEPT_S - 1))
    with pytest.raises(BuildFailed, match=r"(?s)exited with 3 for main.*no compiler"):
        project.build("echo no compiler; exit 3")
    assert not list((tmp_path / "cache").rglob("a.c"))


def test_a_build_sees_a_clean_checkout_with_its_tags(project, tmp_path):
    git(project.source, "init")
    git(project.source, "add", ".")
    git(project.source, "commit", "--message=A change")
    git(project.source, "tag", "v1")
    export(project.source, git(project.source, "rev-parse", "HEAD"), tmp_path / "checkout", print)
    project.source = tmp_path / "checkout"
    command = "git diff-index --exit-code HEAD && git describe --tags"
    assert project.build(command).log.read_text() == "v1\n" and project.build(command).is_reused


def test_a_child_has_the_folder_of_its_fork_and_a_trace_must_be_whole(tmp_path):
    lines = [
        '1 chdir("/one") = 0',
        "1 vfork( <unfinished ...>",
        '2 access("early", F_OK) = -1 ENOENT (No such file or directory)',
        "2 +++ exited with 0 +++",
        "1 <... vfork resumed>) = 2",
        '1 chdir("/two") = 0',
        "1 vfork( <unfinished ...>",
        '2 access("same id", F_OK) = 0',
        "1 <... vfork resumed>) = 2",
        "1 exit_group(0) = ?",
    ]
    trace = read_trace(write(tmp_path / "trace", "\n".join(lines)), tmp_path)
    assert (trace.paths["/one/early"], trace.paths["/two/same id"], trace.gap) == (Use.ABSENT, Use.PRESENT, None)
    for damaged in (lines[:-1], [*lines[:-2], lines[-1]], [lines[0], "1 what is this", *lines[1:]]):
        assert read_trace(write(tmp_path / "trace", "\n".join(damaged)), tmp_path).gap
