"""The environment variables and the git commit that a run records."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.redaction import redact_variables
from runner.results.records import Environment

_PREFIXES = (
    "NCCL_", "CUDA_", "TORCH_", "PYTORCH_", "GLOO_", "OMP_", "MKL_", "OPENBLAS_", "CUBLAS_", "CUDNN_", "CUPY_",
    "TRITON_", "UCX_", "FI_", "NVIDIA_TF32_", "NVIDIA_VISIBLE_",
)  # fmt: skip
_NAMES = ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_PARTITION")
_GIT_STATUS = ("status", "--porcelain=v2", "--branch", "--untracked-files=no")
_GIT_TIMEOUT_S = 5


def allowed_variables(variables: Mapping[str, Any]) -> dict[str, str]:
    """Keep only the variables that bear on performance, and redact the secrets among them."""
    kept = {name: str(value) for name, value in variables.items() if name.startswith(_PREFIXES) or name in _NAMES}
    return redact_variables(dict(sorted(kept.items())))


def _git(folder: Path, *words: str, env: Mapping[str, str] | None = None) -> list[str]:
    """Run git in `folder` and return the lines that it prints."""
    command = ["git", "--no-optional-locks", *words]
    environ = {**os.environ, **(env or {})}
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, timeout=_GIT_TIMEOUT_S, check=True)
    return os.fsdecode(done.stdout).splitlines()


def _untrusted_status(folder: Path) -> list[str]:
    """The status of a checkout that git distrusts because it belongs to another user.

    Its settings can name programs that `git status` would run. So they are read only to find its commit and its
    files, and the status comes from an empty repository that borrows those.
    """
    places = ("--path-format=absolute", "--show-toplevel", "--git-path", "index", "--git-path", "objects")
    root, index, objects, commit = _git(folder, "-c", "safe.directory=*", "rev-parse", *places, "HEAD")
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "refs").mkdir()
        Path(empty, "HEAD").write_text(commit)
        env = {"GIT_DIR": empty, "GIT_WORK_TREE": root, "GIT_INDEX_FILE": index, "GIT_OBJECT_DIRECTORY": objects}
        return _git(Path(root), *_GIT_STATUS, "--ignore-submodules=dirty", env=env)


def git_state(folder: Path) -> Environment:
    """The commit that `folder` is at and whether tracked files differ from it, or why that is not known."""
    top = next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent / ".git")), None)
    try:
        try:
            lines = _git(folder, *_GIT_STATUS)
        except subprocess.CalledProcessError:
            lines = _untrusted_status(folder)
    except (OSError, subprocess.SubprocessError) as error:
        if not top:
            return {}
        stderr = os.fsdecode(getattr(error, "stderr", None) or b"").strip()
        return {"git_problem": stderr.partition("\n")[0] or str(error)}
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    if commit == "(initial)":
        return {}
    is_dirty = any(not line.startswith("#") for line in lines)
    return {"git_commit": commit, "git_dirty": is_dirty, "git_folder": str(top or folder)}
