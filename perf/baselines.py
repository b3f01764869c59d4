"""What kernrig is measured against: `launched` under torchrun, `forked`, `large`, `spin` or `empty`."""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

SIZES = [1024 * 2**power for power in range(11)]


def sweep() -> None:
    for size in SIZES:
        buffer = torch.zeros(size // 4)
        for _ in range(5):
            dist.all_reduce(buffer)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(20):
            dist.all_reduce(buffer)
        if dist.get_rank() == 0:
            print(size, (time.perf_counter() - start) / 20 * 1e6, flush=True)


def large() -> None:
    buffer, times = torch.zeros(4 * 2**20), []
    for _ in range(45):
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(buffer)
        times.append((time.perf_counter() - start) * 1e6)
    slowest = torch.tensor(times[5:])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(statistics.median(slowest.tolist()), flush=True)


def fork(ranks: int, work) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(ranks):
            if os.fork() == 0:
                torch.set_num_threads(1)
                dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
                work()
                dist.barrier()
                os._exit(0)
        if any(os.wait()[1] for _ in range(ranks)):
            sys.exit("a rank failed")


def main(name: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if name == "launched":
        dist.init_process_group("gloo")
        sweep()
        dist.destroy_process_group()
    elif name == "forked":
        for ranks in (2, 3, 4):
            fork(ranks, sweep)
    elif name == "large":
        fork(2, large)
    else:
        import subjects
        from torch.utils.benchmark import Timer

        print(Timer("call()", globals={"call": getattr(subjects, name)}).blocked_autorange().median * 1e6)


if __name__ == "__main__":
    main(sys.argv[1])
