"""Starting the workers of this host, alone or as one of several that torchrun or srun launched."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.errors import ConfigError, exit_code_of
from runner.launch.fleet import Fleet
from runner.launch.host import LocalHost
from runner.launch.multinode.detect import detect_launch, store_address
from runner.launch.multinode.transport import KEY_CURE, read_key
from runner.launch.runtime import Runtime
from runner.protocol import Machine
from runner.runs.finished import Finished
from runner.runs.warm import warm_in_use


@dataclass
class Hosts:
    """The hosts of a command, and the code that the other launched processes exit with."""

    fleet: Fleet
    exit_code: int = 0


@contextlib.contextmanager
def local_host(configs: Sequence[Config] = ()) -> Iterator[LocalHost]:
    """Open this host, and start the fork servers of the first two jobs in the background."""
    runtimes = [Runtime.of(next(iter(config.bench.values()))) for config in configs[:2]]
    warm = None if detect_launch(os.environ) else warm_in_use()
    local = warm.host if warm else LocalHost()
    try:
        for runtime in dict.fromkeys(runtimes or [Runtime()]):
            local.warm(runtime)
        yield local
    except KeyboardInterrupt:
        local.cancel()  # a pool's thread may be about to start a worker
        raise
    finally:
        local.reset() if warm else local.close()


def probe_machine() -> Machine:
    with local_host() as local:
        return Fleet(local).survey(Benchmark())[0]


def serve_unless_first(
    configs: Sequence[Config], sends_jobs: str | None = None, secrets: Mapping[str, Any] | None = None
) -> Finished | None:
    """Under torchrun or srun, serve rank 0 until its command is over. On rank 0, or alone, return None at once.

    `sends_jobs` names what has rank 0 make configs that the other ranks cannot know. Those must be signed.
    """
    launched = detect_launch(os.environ)
    if launched is None:
        return None
    key = read_key(os.environ)
    if sends_jobs and not key:
        raise ConfigError(
            f"for {sends_jobs}, the first host has to send configs to the others, "
            f"which run them only if they are signed. {KEY_CURE}"
        )
    if launched.index == 0:
        return None
    from runner.launch.multinode.follower import follow

    launched = replace(launched, address=store_address(launched))
    with local_host(configs) as local:
        return Finished(None, follow(launched, key, local, configs, secrets or {}))


@contextlib.contextmanager
def open_hosts(configs: Sequence[Config]) -> Iterator[Hosts]:
    """Open this host. On rank 0 of a launch, gather the other hosts too, and dismiss them at the end."""
    with local_host(configs) as local:
        launched = detect_launch(os.environ)
        if launched is None:
            yield Hosts(Fleet(local))
            return
        from runner.launch.multinode.leader import Leader
        from runner.launch.multinode.transport import lost_after_s

        launched = replace(launched, address=store_address(launched))
        timeout = configs[0].timeout
        leader = Leader(launched, read_key(os.environ), local, timeout.init_s, lost_after_s(timeout.op_s))
        try:
            leader.gather(configs)
            hosts = Hosts(Fleet(local, leader))
            yield hosts
        except BaseException as error:
            leader.close(exit_code_of(error), str(error) or "the first host was interrupted")
            raise
        leader.close(hosts.exit_code, None)
