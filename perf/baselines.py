"""What kernrig is measured against: `launched` under torchrun, `forked`, `large`, `spin`, `empty` or a script."""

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


def check_and_time(variants: dict, *arguments: torch.Tensor) -> None:
    """Hold each variant against the first, and time it as kernrig does: for a second, and ten calls at least."""
    from torch.utils.benchmark import Timer

    expected = next(iter(variants.values()))(*arguments)
    for name, call in variants.items():
        start = time.perf_counter()
        answer = call(*arguments)
        least_s = max(1, 10 * (time.perf_counter() - start))
        torch.testing.assert_close(answer, expected, rtol=1e-4, atol=1e-4)
        names = {"call": call, "arguments": arguments}
        timer = Timer("call(*arguments)", globals=names, num_threads=torch.get_num_threads())
        print(name, timer.blocked_autorange(min_run_time=least_s).median)


@torch.no_grad()
def model() -> None:
    from language_model import LENGTHS, Logits, get_inputs

    variants = {attention: Logits(attention).eval() for attention in ("eager", "sdpa")}
    for length in LENGTHS:
        check_and_time(variants, *get_inputs(length))


def readme() -> None:
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", "examples"))
    from distances import broadcast, matmul

    torch.set_num_threads(1)
    for n in (32, 64):
        check_and_time({"broadcast": broadcast, "matmul": matmul}, torch.randn(n, 128), torch.randn(n, 128))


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
    elif name == "model":
        model()
    elif name == "readme":
        readme()
    else:
        import subjects
        from torch.utils.benchmark import Timer

        print(Timer("call()", globals={"call": getattr(subjects, name)}).blocked_autorange().median * 1e6)


if __name__ == "__main__":
    main(sys.argv[1])
