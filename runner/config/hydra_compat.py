"""What kernrig does with the keys under `hydra`: a resolver, callbacks, and a notice for each key of no effect."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.config.hydra_internals import Callbacks, resolving
from runner.config.loader import Document
from runner.config.origins import Origin, Origins
from runner.errors import ConfigError
from runner.redaction import redact_argument

# What to use in place of the keys with which Hydra names folders.
INSTEAD = {
    "hydra.searchpath": "--config-dir",
    "hydra.run.dir": "output_dir=",
    "hydra.sweep.dir": "output_dir=",
}
_ALWAYS_USED = ("hydra.mode", "hydra.callbacks", "hydra.job.env_set", "hydra.job.env_copy", "hydra.job.name")
_USED_IN_SWEEPS = ("hydra.launcher", "hydra.sweeper")
# kernrig does this anyway, so there is nothing to tell.
_AS_IT_IS = {"hydra.job.chdir": "false"}


def for_job(config: DictConfig, number: int) -> DictConfig:
    """The `hydra` node as one job sees it, in a config that holds nothing else."""
    own = copy.deepcopy(OmegaConf.masked_copy(config, ["hydra"]))
    with read_write(own.hydra), open_dict(own.hydra):
        own.hydra.job.num, own.hydra.job.id = number, str(number)
    return own


def variables_of(config: DictConfig) -> Any:
    """The variables under hydra.job.env_set, with their interpolations still to be resolved."""
    return OmegaConf.to_container(config.hydra.job.env_set)


def command_wide_keys(config: DictConfig) -> dict[str, Any]:
    """The settings of Hydra's that hold for a whole command, and so cannot differ between its jobs."""
    settings: dict[str, Any] = {
        f"hydra.{name}": OmegaConf.to_container(config.hydra[name]) if config.hydra[name] else {}
        for name in ("launcher", "sweeper", "callbacks")
    }
    settings["hydra.sweeper"].pop("params", None)
    return settings


def _leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _leaves(value, f"{name}.{key}")
    else:
        yield name, node


def _chosen_groups(document: Document) -> Iterator[tuple[str, Any]]:
    """Each of Hydra's own groups that a file's `defaults` list names, with the option."""
    for entry in document.data.get("defaults") or ():
        for name, option in entry.items() if isinstance(entry, dict) else ():
            group = name.removeprefix("override ").lstrip("/")
            if group.startswith("hydra/"):
                yield group, option


def unused_keys(origins: Origins, arguments: Mapping[str, str], multirun: bool) -> list[str]:
    """A notice for each of Hydra's keys that is set to no effect.

    `arguments` has the name and the text of each of Hydra's overrides.
    """
    given = {
        name.replace("/", "."): (redact_argument(f"argument {name}={text}"), text) for name, text in arguments.items()
    }
    for package, document in origins.files:
        for name, value in _leaves(document.data.get("hydra", {}) if not package else {}, "hydra"):
            origin = Origin(file=document).at(*name.split("."))
            given.setdefault(name, (origin.explain(""), value))
        for group, option in _chosen_groups(document):
            given.setdefault(group.replace("/", "."), (f"{document.path.name}: {group}", option))
    notices = []
    for name, (place, value) in given.items():
        if name.startswith(_ALWAYS_USED) or _AS_IT_IS.get(name) == str(value).lower():
            continue
        if not name.startswith(_USED_IN_SWEEPS):
            advice = f". Use {INSTEAD[name]}" if name in INSTEAD else ""
            notices.append(f"{place} has no effect in kernrig{advice}")
        elif not multirun and value != "basic":
            notices.append(f"{'.'.join(name.split('.')[:2])} has no effect without -m")
    return list(dict.fromkeys(notices))


class Hooks:
    """The callbacks under hydra.callbacks. Each gets the resolved config, with the `hydra` node.

    In a job that a launcher has submitted, the config has only that node.
    """

    def __init__(self, config: DictConfig, multirun: bool) -> None:
        self._config, self._multirun = config, multirun
        try:
            with resolving(for_job(config, 0)):
                self._callbacks = Callbacks(config)
        except (HydraException, ImportError) as error:
            advice = ". Its module must be installed or on PYTHONPATH" if "Error locating" in str(error) else ""
            raise ConfigError(f"hydra.callbacks: {' '.join(str(error).split())}{advice}") from None

    def _whole(self, data: dict[str, Any], number: int, folder: Path | None) -> DictConfig:
        whole = for_job(self._config, number)
        with read_write(whole), open_dict(whole), read_write(whole.hydra):
            whole.merge_with(data)
            if folder is not None:
                whole.hydra.runtime.output_dir = str(folder).replace("${", "\\${")
        return whole

    @contextlib.contextmanager
    def around_run(self, data: dict[str, Any]) -> Iterator[None]:
        """Call back before and after a run or a sweep. `data` is the first job's config."""
        callbacks, whole = self._callbacks, self._whole(data, 0, None)
        if self._multirun:
            start, end = callbacks.on_multirun_start, callbacks.on_multirun_end
        else:
            start, end = callbacks.on_run_start, callbacks.on_run_end
        start(config=whole, config_name=None)
        try:
            yield
        finally:
            end(config=whole, config_name=None)

    @contextlib.contextmanager
    def around_job(self, data: dict[str, Any], number: int, folder: Path, result: Callable[[], Any]) -> Iterator[None]:
        """Call back before and after a job. What `result` gives afterwards is the job's return value."""
        whole = self._whole(data, number, folder)
        returned = JobReturn(cfg=whole, hydra_cfg=whole, working_dir=os.getcwd(), task_name="kernrig")
        task: Any = result
        with resolving(whole):
            self._callbacks.on_job_start(config=whole, task_function=task)
            try:
                yield
                returned.return_value, returned.status = result(), JobStatus.COMPLETED
            except BaseException as error:
                returned.return_value, returned.status = error, JobStatus.FAILED
                raise
            finally:
                self._callbacks.on_job_end(config=whole, job_return=returned)
