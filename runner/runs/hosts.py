"""Starting this host's workers, alone or as one of a launch."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.errors import ConfigError, exit_code_of
from runner.launch.fleet import Fleet
from runner.launch.host import LocalHost
from runner.launch.multinode.detect import Launched, detect_launch, store_address
from runner.launch.multinode.transport import KEY_CURE, read_key
from runner.launch.runtime import Runtime
from runner.protocol import Machine
from runner.runs.finished import Finished


@contextlib.contextmanager
def local_host(configs: Sequence[Config] = ()) -> Iterator[LocalHost]:
    with contextlib.closing(LocalHost()) as local:
        firsts = dict.fromkeys(Runtime.of(next(iter(config.bench.values()))) for config in configs[:2])
        for runtime in firsts or [Runtime()]:
            local.warm(runtime)
        yield local


def probe_machine() -> Machine:
    with local_host() as local:
        return Fleet(local).survey(Benchmark())[0]


def _launch(sends_jobs: str | None) -> tuple[Launched, bytes] | None:
    """This process's place in its launch, and the key. `sends_jobs` names what has the first host make configs."""
    if (launched := detect_launch(os.environ)) is None:
        return None
    if not (key := read_key(os.environ)) and sends_jobs:
        raise ConfigError(
            f"for {sends_jobs}, the first host has to send configs to the others, "
            f"which run them only if they are signed. {KEY_CURE}"
        )
    return replace(launched, address=store_address(launched)), key


def follow_if_launched(
    configs: Sequence[Config], sends_jobs: str | None, secrets: Mapping[str, Any] | None = None
) -> Finished | None:
    """On every launched process but the first, serve until the run is over."""
    if (launch := _launch(sends_jobs)) is None or launch[0].index == 0:
        return None
    from runner.launch.multinode.follower import follow

    with local_host(configs) as local:
        return Finished(None, follow(*launch, local, configs, secrets or {}))


def _lead(
    launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], work: Callable[[Fleet], Finished]
) -> Finished:
    from runner.launch.multinode.leader import Leader
    from runner.launch.multinode.transport import lost_after_s

    leader = Leader(launched, key, local, configs[0].timeout.init_s, lost_after_s(configs[0].timeout.op_s))
    try:
        leader.gather(configs)
        finished = work(Fleet(local, leader))
    except BaseException as error:
        leader.close(exit_code_of(error), str(error) or "the first host was interrupted")
        raise
    leader.close(finished.exit_code, None)
    return finished


def with_fleet(configs: Sequence[Config], work: Callable[[Fleet], Finished], sends_jobs: str | None = None) -> Finished:
    """Do `work` on the first host of a launch, or on the only one."""
    if followed := follow_if_launched(configs, sends_jobs):
        return followed
    with local_host(configs) as local:
        launch = _launch(sends_jobs)
        return _lead(*launch, local, configs, work) if launch else work(Fleet(local))
