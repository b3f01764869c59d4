"""What is recorded of the surroundings of a run."""

import subprocess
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


def allowed_variables(variables: Mapping[str, Any]) -> dict[str, str]:
    """Only the variables that bear on performance, with secrets among them redacted."""
    kept = {name: str(value) for name, value in variables.items() if name.startswith(_PREFIXES) or name in _NAMES}
    return redact_variables(dict(sorted(kept.items())))


def git_state(folder: Path) -> Environment:
    """The commit that `folder` is at, and whether tracked files differ from it. Empty outside a repository."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "(initial)")
    if commit == "(initial)":
        return {}
    return {"git_commit": commit, "git_dirty": any(not line.startswith(b"#") for line in lines)}
