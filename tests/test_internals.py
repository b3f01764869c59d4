"""What kernrig uses of other libraries beyond their public interfaces is still there."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from runner.config import hydra_internals
from runner.worker.torch_internals import operations_begun

SOURCES = {path: ast.parse(path.read_text()) for path in (Path(__file__).parents[1] / "runner").rglob("*.py")}


def test_hydra_still_loads_each_file_through_the_method_that_is_overridden():
    base = hydra_internals.Loader.__base__
    assert list(inspect.signature(base._load_single_config).parameters) == ["self", "default", "repo"]
    assert "self._load_single_config(" in inspect.getsource(base._compose_config_from_defaults_list)


def test_the_submitit_launcher_is_still_called_as_it_is_submitted():
    launchers = pytest.importorskip("hydra_plugins.hydra_submitit_launcher.submitit_launcher")
    parameters = list(inspect.signature(launchers.SlurmLauncher.__call__).parameters)
    assert parameters == ["self", "sweep_overrides", "job_dir_key", "job_num", "job_id", "singleton_state"]
    assert launchers.SlurmLauncher._EXECUTOR == "slurm"


def test_torch_still_counts_a_groups_operations_and_has_default_timeouts(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = operations_begun(dist.group.WORLD)
        dist.all_reduce(torch.ones(1))
        assert operations_begun(dist.group.WORLD) == before + 1
    finally:
        dist.destroy_process_group()
    assert "default_pg_timeout" in inspect.getsource(dist.distributed_c10d._get_default_timeout)


def test_only_the_modules_for_it_import_a_private_part():
    for path, tree in SOURCES.items():
        imported = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        assert path.stem.endswith("_internals") or not [name for name in imported if "._" in name], path
