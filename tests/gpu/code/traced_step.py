"""One rank of two, whose step is traced without shapes: `python traced_step.py RANK FOLDER`."""

import sys

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.cuda.set_device(rank)
dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2, device_id=torch.device(rank))
part, other, whole = (torch.zeros(size, dtype=torch.bfloat16, device="cuda") for size in (32, 32, 64))
with profile(activities=[ProfilerActivity.CPU]) as recorded:
    dist.all_reduce(part)
    dist.all_gather(list(whole.chunk(2)), part)
    dist.reduce_scatter(part, list(whole.chunk(2)))
    exchange = [dist.P2POp(dist.isend, part, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    dist.barrier()
recorded.export_chrome_trace(f"{folder}/rank{rank}.json")
dist.destroy_process_group()
