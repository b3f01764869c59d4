"""All that kernrig uses of Hydra's submitit launcher beyond its public interface. pyproject.toml caps its version.

Its own `launch` waits for the jobs, and gives up on all of them at the first that Slurm kills. So they are submitted
here, with the launcher's settings, and with the launcher as the function that each job calls.
"""

from collections.abc import Sequence
from typing import Any


def submit(launcher: Any, numbers: Sequence[int]) -> list[Any]:
    """Submit the jobs with these numbers, and return submitit's handle of each."""
    import submitit
    from hydra.core.singleton import Singleton
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    cluster, settings = launcher._EXECUTOR, dict(launcher.params)
    folder = settings.pop("submitit_folder")
    requeueing = {}
    if "max_num_timeout" in settings:
        requeueing[f"{cluster}_max_num_timeout"] = settings.pop("max_num_timeout")
    executor = submitit.AutoExecutor(folder, cluster, **requeueing)
    common = BaseQueueConf.__dataclass_fields__
    executor.update_parameters(**{key if key in common else f"{cluster}_{key}": settings[key] for key in settings})
    state = Singleton.get_state()
    calls = [([f"job={number}"], "hydra.sweep.dir", number, str(number), state) for number in numbers]
    return executor.map_array(launcher, *zip(*calls, strict=True))
