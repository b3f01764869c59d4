"""Hydra's launchers and sweepers, driving jobs whose configs are already frozen."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.config.hydra_compat import variables_of
from runner.config.hydra_internals import Callbacks
from runner.config.sweep import Jobs
from runner.redaction import secret_names

Trials = Callable[[Sequence[Sequence[str]], int], Sequence[float | None]]


class _JobNumbers:
    """A stand-in for Hydra's loader, which would read the files again. A job's whole config is its number."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        with open_dict(config):
            config.job = int(sweep_overrides[0].partition("=")[2])
        return config


def _hydra_only(source: Jobs, folder: Path) -> DictConfig:
    """The config for a launcher or a sweeper, which has only the `hydra` node.

    Launchers write their config to disk, and the user's may have secrets in it.
    """
    whole = copy.deepcopy(source.hydra)
    with read_write(whole), open_dict(whole):
        whole.hydra.sweep.dir = str(folder).replace("${", "\\${")
        whole.hydra.sweep.subdir = "${hydra.job.num}"
        whole.hydra.output_subdir = None
        whole.hydra.job.chdir = False
        for name in secret_names(variables_of(whole)):  # the workers get them with the rest of `env`
            del whole.hydra.job.env_set[name]
        whole.hydra.job.override_dirname = ""
        whole.hydra.job_logging = {"version": 1, "root": None, "disable_existing_loggers": False}
        whole.hydra.overrides.hydra = whole.hydra.overrides.task = []
        whole.hydra.sweeper.params = None
        OmegaConf.resolve(whole.hydra.launcher)
    return OmegaConf.masked_copy(whole, ["hydra"])


def _context(config: DictConfig) -> HydraContext:
    loader: Any = _JobNumbers()
    return HydraContext(config_loader=loader, callbacks=Callbacks(config))


def make_launcher(source: Jobs, folder: Path, task: Callable[[DictConfig], int]) -> Any:
    """Make the launcher that the command chose.

    Its jobs are launched as `["job=N"]`, and `task` gets a config that holds that number.
    """
    config = _hydra_only(source, folder)
    return Plugins.instance().instantiate_launcher(hydra_context=_context(config), task_function=task, config=config)


@dataclass(frozen=True)
class _Returned:
    """A stand-in for Hydra's JobReturn, which prints a complaint of its own about a failed job."""

    figure: float | None

    @property
    def return_value(self) -> float:
        if self.figure is None:
            raise RuntimeError("more trials failed than hydra.sweeper.max_failure_rate allows")
        return self.figure


def drive_sweeper(source: Jobs, folder: Path, space: list[str], trials: Trials) -> None:
    """Let an optimising sweeper search `space`. `trials` gets each batch's overrides, and gives their figures."""
    config = _hydra_only(source, folder)
    if config.hydra.sweeper.get("max_failure_rate") == 0:
        config.hydra.sweeper.max_failure_rate = 1.0  # a failed trial is a result, and the search goes on
    with read_write(config.hydra):
        config.hydra.launcher = OmegaConf.create({"_target_": "hydra_plugins.kernrig_trials.TrialLauncher"})

    def measure(batch: Sequence[Sequence[str]], first: int) -> list[_Returned]:
        return [_Returned(figure) for figure in trials(batch, first)]

    task: Any = measure
    sweeper = Plugins.instance().instantiate_sweeper(hydra_context=_context(config), task_function=task, config=config)
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)  # each trial is told of already, and a storage's URI may hold a password
    try:
        sweeper.sweep(space)
    except RuntimeError as error:
        # Optuna's grid sampler raises this after its last trial, and Hydra catches it only if that one succeeded.
        if "Study.stop" not in str(error):
            raise
    finally:
        logging.disable(before)
