"""A random project on disk: its git history, its builds, its installation, and the command that gates it."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

from tests.projects.parts import FOLDERS, Parts
from tests.projects.sources import Revision, Sources
from tests.support.repositories import git

ROOT = Path(__file__).resolve().parents[2]
# A slowdown is threefold, so a wide threshold tells it from none in the fewest rounds, also on a busy machine.
OPTIONS = ["--threshold", "50%", "--max-rounds", "48", "mlflow.enabled=false", "--json"]
BUILD_WHEEL = {
    "copy": "build_wheel(sys.argv[1])",
    "finder": "build_editable(sys.argv[1])",
    "pth": "build_editable(sys.argv[1], {'editable_mode': 'compat'})",
}


def run(command: list, folder: Path, **options) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed in {folder}:\n{done.stdout}{done.stderr}")
    return done.stdout


class Environment:
    """A virtual environment that sees kernrig and the packages of this one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))

    def create(self) -> None:
        if self.python.exists():
            return
        with tempfile.TemporaryDirectory() as scratch:  # venv refuses a path with a colon
            venv.create(scratch, symlinks=True)
            shutil.copytree(scratch, self.folder, symlinks=True)
        lines = [ROOT, *(f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages())]
        (self.packages / "_kernrig.pth").write_text("".join(f"{line}\n" for line in lines))

    def install(self, top: Path, how: str) -> None:
        """Have setuptools make a wheel, and unpack it as pip would, which itself takes several seconds."""
        with tempfile.TemporaryDirectory() as scratch:
            code = f"import sys; from setuptools.build_meta import *; {BUILD_WHEEL[how]}"
            run([sys.executable, "-P", "-c", code, scratch], top)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for member in wheel.infolist():
                    os.chmod(wheel.extract(member, self.packages), member.external_attr >> 16 & 0o777)
                record = next(self.packages / name for name in wheel.namelist() if name.endswith(".dist-info/RECORD"))
        origin = {"url": top.as_uri(), "dir_info": {} if how == "copy" else {"editable": True}}
        for name, text in (("direct_url.json", json.dumps(origin)), ("INSTALLER", "pip\n")):
            record.with_name(name).write_text(text)
            record.write_text(f"{record.read_text()}{record.parent.name}/{name},,\n")


class Project:
    """The project of some parts, in a folder of its own under `parent`. `start` and then `change` make it."""

    def __init__(self, parts: Parts, parent: Path) -> None:
        self.parts = parts
        self.home = parent / f"{parts.seed}-{'twin' if parts.is_twin else 'slow'}"
        self.repository = self.home / FOLDERS[parts.folder]
        self.inner = Path("libs/fast" if parts.nested else ".")
        self.top = self.repository / self.inner
        self.environment = Environment(self.top / ".venv" if parts.venv == "inside" else parent / "venv")
        self.old = self._sources(Revision())
        self.new = self._sources(Revision(None if parts.is_twin else parts.site, parts.rename, parts.harmless))

    def _sources(self, revision: Revision) -> Sources:
        return Sources(self.parts, revision, self.top, self.home / "prefix")

    def start(self) -> None:
        """Commit the old revision to main, build and install it, and go to a new branch."""
        parts, old = self.parts, self.old
        self.top.mkdir(parents=True)
        git(self.repository, "init", "-q", "-b", "main")
        for number, folder in enumerate(old.submodules):
            upstream = self.home / f"upstream{number}"
            git(self.home, "init", "-q", "-b", "main", upstream)
            git(upstream, "commit", "-q", "--allow-empty", "-m", "Start")
            git(self.repository, "submodule", "add", "-q", upstream, self.inner / folder)
        self._edit({}, old.files, "committed")
        if parts.data:
            (self.top / old.data_file).parent.mkdir()
            (self.top / old.data_file).write_bytes(b"\1")
        if parts.diverged:
            git(self.repository, "branch", "feature")
            # Against the working tree the base is the merge base, so a slowdown on main must hide nothing.
            ahead = self._sources(Revision("core" if parts.sides == "tree" else None)).files
            self._edit(old.files, {**ahead, "CHANGES.md": "Main has moved on.\n"}, "committed")
        git(self.repository, "checkout", "-q", *([] if parts.diverged else ["-b"]), "feature")
        self.environment.create()
        if parts.state != "absent":
            self._build()
        if parts.install != "none":
            self.environment.install(self.top, parts.install)

    def change(self) -> None:
        """Make the change that is to be judged."""
        parts = self.parts
        self._edit(self.old.files, self.new.files, parts.edit)
        if parts.sides == "commits from main":
            git(self.repository, "checkout", "-q", "--recurse-submodules", "main")
            if not parts.yaml_tracked:
                (self.top / self.old.yaml).write_text(self.old.files[str(self.old.yaml)])
        if parts.state == "fresh":
            self._build()
            if parts.install == "copy":
                self.environment.install(self.top, "copy")

    def _build(self) -> None:
        if self.parts.needs_build:
            run(["make", "-B", "install" if self.parts.built_in == "outside" else "all"], self.top)

    def _edit(self, before: dict[str, str], after: dict[str, str], edit: str) -> None:
        changed = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        for path in changed:
            if path in after:
                (self.top / path).parent.mkdir(parents=True, exist_ok=True)
                (self.top / path).write_text(after[path])
            else:
                (self.top / path).unlink()
        if edit == "unstaged":
            return
        staged = {path for path in changed if self.parts.yaml_tracked or path != str(self.old.yaml)}
        for folder in self.old.submodules:
            if inside := {path for path in staged if path.startswith(f"{folder}/")}:
                git(self.top / folder, "add", "--", *(os.path.relpath(path, folder) for path in inside))
                git(self.top / folder, "commit", "-q", "-m", "Tune")
                git(self.top / folder, "push", "-q", "origin", "HEAD:refs/heads/tuned")
                staged = staged - inside | {folder}
        git(self.top, "add", "--", *staged)
        if edit == "committed":
            git(self.repository, "commit", "-q", "--allow-empty", "-m", "Change" if before else "Start")

    def command(self, is_changed: bool = True) -> tuple[Path, list[str]]:
        """Where kernrig is run, and its arguments."""
        parts, package = self.parts, self.top / self.old.folder
        folder = {"top": self.top, "package": package}.get(parts.cwd, self.home)
        yaml = os.path.relpath(self.top / self.old.yaml, folder)
        if parts.cwd == "link":
            if not (link := self.home / "link").exists():
                link.symlink_to(self.repository)
            yaml = str(link / self.inner / self.old.yaml)
        sides = ["git:main", "." if parts.sides == "tree" else "git:feature"] if is_changed else ["git:HEAD", "."]
        words = ["ab", *sides, yaml, *OPTIONS]
        if parts.path == "PYTHONPATH" and parts.cwd != "top":
            words.append(f"env.PYTHONPATH={self.top / self.old.root}")
        if parts.build != "none":
            # A partial build leaves out what the case runs, or puts it in one place for both sides.
            target = "all" if parts.build == "full" else "install" if parts.built_in == "outside" else "NOTES.txt"
            words += ["--build", f"make -C {self.inner} {target}"]
        outputs = {"dot": ".", "source": os.path.relpath(package, folder), "outside": self.home / "results"}
        if parts.output_dir in outputs:
            words.append(f"output_dir={outputs[parts.output_dir]}")
        return folder, words
