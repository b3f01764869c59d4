"""Starting this host's workers, alone or as one of a launch."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from runner.commands.finished import Finished
from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.config.settings import Timeout
from runner.errors import exit_code_of
from runner.execute.agreement import Fingerprint, fingerprint
from runner.execute.fleet import Fleet
from runner.execute.launchers import Launched, detect_launch
from runner.execute.local import LocalHost
from runner.execute.runtime import Runtime
from runner.protocol import Machine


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


def follow_if_launched(configs: Sequence[Config] | None) -> Finished | None:
    """On every launched process but the first, serve until the run is over. None is for a config not known here."""
    launched = detect_launch(os.environ)
    if launched is None or launched.index == 0:
        return None
    from runner.execute.follower import follow

    timeout = configs[0].timeout if configs else Timeout()
    with local_host(configs or ()) as local:
        return Finished(
            None, follow(launched, local, fingerprint(configs) if configs else Fingerprint(), timeout.init_s)
        )


def _lead(
    launched: Launched, local: LocalHost, configs: Sequence[Config], work: Callable[[Fleet], Finished]
) -> Finished:
    from runner.execute.leader import Leader
    from runner.execute.link import lost_after_s

    leader = Leader(launched, local, configs[0].timeout.init_s, lost_after_s(configs[0].timeout.op_s))
    try:
        leader.gather(fingerprint(configs))
        finished = work(Fleet(local, leader))
    except BaseException as error:
        leader.close(exit_code_of(error), str(error) or "the first host was interrupted")
        raise
    leader.close(finished.exit_code, None)
    return finished


def with_fleet(configs: Sequence[Config], work: Callable[[Fleet], Finished]) -> Finished:
    """Do `work` on the first host of a launch, or on the only one."""
    if followed := follow_if_launched(configs):
        return followed
    with local_host(configs) as local:
        launched = detect_launch(os.environ)
        return _lead(launched, local, configs, work) if launched else work(Fleet(local))
